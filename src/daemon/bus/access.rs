//! Identifies a caller, and checks its rights. Anyone may read, and a change needs root or polkit's consent.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::{OnceCell, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use zbus::Connection;
use zbus::fdo::{ConnectionCredentials, DBusProxy};
use zbus::message::{Flags, Header};
use zbus::proxy::CacheProperties;
use zbus_polkit::policykit1::{AuthorityProxy, AuthorizationResult, CheckAuthorizationFlags, Subject};

use crate::api::BusError;
use crate::daemon::service::handle::{ANSWER_TIMEOUT, Service};
use crate::daemon::service::limits::Ticket;
use crate::host::accounts::{describe_user, start_time_of, user_name};
use crate::model::{Account, Fault, FaultKind, Requester, Viewer};

pub const APPLY: &str = "org.nvidia.mig1.apply";
pub const REBOOT: &str = "org.nvidia.mig1.reboot";
pub const RESET_FAILED: &str = "org.nvidia.mig1.reset-failed";
pub const LEASE: &str = "org.nvidia.mig1.lease";
pub const RELOAD: &str = "org.nvidia.mig1.reload";

/// systemd's own right. To bind a unit is to have it stopped and started.
pub const MANAGE_UNITS: &str = "org.freedesktop.systemd1.manage-units";

const PROMPT_TIMEOUT: Duration = Duration::from_secs(240);

/// How long a user's name may take to look up. The directory may be across a network.
const NAME_TIMEOUT: Duration = Duration::from_secs(2);

/// Who is behind a connection, as the bus or the kernel says.
#[derive(Clone, Default)]
struct Credentials {
    uid: Option<u32>,
    pid: Option<u32>,
    groups: Vec<u32>,
}

/// A connection for asking the bus about callers. On the main connection the answers would queue behind other calls,
/// and large requests would pile up in memory before the limits could refuse them.
static ENQUIRIES: OnceCell<Connection> = OnceCell::const_new();

/// The questions that polkit may have open at a time. The bus allows a connection 128 calls that await their replies. A
/// question that prompts for a password takes no permit, since that would hold up the others.
static POLKIT_CALLS: Semaphore = Semaphore::const_new(32);

/// The sender of one call.
pub struct Caller<'a> {
    connection: &'a Connection,
    header: &'a Header<'a>,
    credentials: Credentials,
    _ticket: Option<Ticket>,
}

impl<'a> Caller<'a> {
    pub async fn of(connection: &'a Connection, header: &'a Header<'a>) -> Self {
        // Only a bus vouches for a message's sender. A peer can write any name there.
        let credentials = if !connection.is_bus() {
            connection.peer_creds().await.map(|found| Credentials::from(&**found)).unwrap_or_default()
        } else {
            ask_bus(header).await.unwrap_or_default()
        };
        Self { connection, header, credentials, _ticket: None }
    }

    /// Identifies the caller, and counts its call against the limits until the value is dropped.
    pub async fn admit(service: &Service, connection: &'a Connection, header: &'a Header<'a>) -> Result<Self, Fault> {
        let bytes = header.primary().body_len() as usize;
        let caller = Self::of(connection, header).await;
        Ok(Self { _ticket: Some(service.limits.admit(&caller.viewer(), bytes)?), ..caller })
    }

    pub fn pid(&self) -> Option<u32> {
        self.credentials.pid.filter(|pid| *pid != 0)
    }

    pub fn viewer(&self) -> Viewer {
        match self.credentials.uid {
            Some(uid) if is_privileged(uid) => Viewer::Root,
            Some(uid) => Viewer::User { uid, groups: self.credentials.groups.clone() },
            None => Viewer::Anyone,
        }
    }

    pub async fn requester(&self) -> Requester {
        let pid = self.pid();
        let mut name = self.bare_name();
        if let Some(uid) = self.credentials.uid
            && let Ok(Ok(user)) = timeout(NAME_TIMEOUT, spawn_blocking(move || describe_user(uid, pid))).await
        {
            name = user;
        }
        Requester { name: pid.map_or(name.clone(), |pid| format!("{name}, PID {pid}")), pid }
    }

    /// The caller's account, as a lease records it.
    pub async fn account(&self) -> Result<Account, Fault> {
        let unknown = || Fault::new(FaultKind::AccessDenied, "the bus does not say who is calling; try again");
        let uid = self.credentials.uid.ok_or_else(unknown)?;
        let name = timeout(NAME_TIMEOUT, spawn_blocking(move || user_name(uid))).await;
        Ok(Account { uid, user: name.ok().and_then(Result::ok).flatten().unwrap_or(uid.to_string()), pid: self.pid() })
    }

    fn bare_name(&self) -> String {
        self.credentials.uid.map_or("an unknown user".to_owned(), |uid| format!("uid {uid}"))
    }

    pub async fn require(&self, action: &str) -> Result<(), BusError> {
        self.check(action, self.header.primary().flags().contains(Flags::ALLOW_INTERACTIVE_AUTH)).await
    }

    /// Whether the caller may do this without a password. It never prompts.
    pub async fn holds(&self, action: &str) -> bool {
        self.check(action, false).await.is_ok()
    }

    async fn check(&self, action: &str, interactive: bool) -> Result<(), BusError> {
        if self.viewer() == Viewer::Root {
            return Ok(());
        }
        let refusal = |cause: &str| {
            format!("{} is not authorized ({cause}); use sudo, or have a polkit rule allow {action}", self.bare_name())
        };
        let mut answer = {
            let _permit = POLKIT_CALLS.acquire().await;
            timeout(ANSWER_TIMEOUT, self.ask_polkit(action, false)).await
        };
        if interactive && matches!(&answer, Ok(Ok(answer)) if answer.is_challenge) {
            answer = timeout(PROMPT_TIMEOUT, self.ask_polkit(action, true)).await;
        }
        let cause = match answer {
            Ok(Ok(answer)) if answer.is_authorized => return Ok(()),
            Ok(Ok(answer)) if answer.is_challenge => {
                return Err(BusError::needs_prompt(refusal("it takes a password")));
            }
            Ok(Ok(_)) => "polkit refuses".to_owned(),
            Ok(Err(error)) => format!("cannot ask polkit: {error}"),
            Err(_) => "polkit does not answer".to_owned(),
        };
        Err(Fault::new(FaultKind::AccessDenied, refusal(&cause)).into())
    }

    async fn ask_polkit(&self, action: &str, interactive: bool) -> zbus::Result<AuthorizationResult> {
        if self.connection.is_bus() {
            return ask_about(self.connection, Subject::new_for_message_header(self.header), action, interactive).await;
        }
        // A connection can outlive its process, and polkit finds the login session by the PID. So check, both before
        // and after asking polkit, that the PID has not gone to another process.
        let ended = || zbus::Error::Failure("the process that connected has ended, so connect anew".to_owned());
        let (pid, uid) = self.pid().zip(self.credentials.uid).ok_or_else(ended)?;
        let started = start_time_of(pid, uid).ok_or_else(ended)?;
        let subject = Subject::new_for_pid(pid, Some(started), Some(uid));
        let answer = ask_about(enquiries().await?, subject, action, interactive).await?;
        if start_time_of(pid, uid) == Some(started) { Ok(answer) } else { Err(ended()) }
    }
}

async fn ask_about(
    bus: &Connection,
    subject: Result<Subject, zbus_polkit::Error>,
    action: &str,
    interactive: bool,
) -> zbus::Result<AuthorizationResult> {
    let subject = subject.map_err(|error| zbus::Error::Failure(error.to_string()))?;
    let authority = AuthorityProxy::builder(bus).cache_properties(CacheProperties::No).build().await?;
    let flags =
        if interactive { CheckAuthorizationFlags::ALLOW_USER_INTERACTION } else { CheckAuthorizationFlags::default() };
    authority.check_authorization(&subject, action, &HashMap::new(), flags, "").await
}

impl From<&ConnectionCredentials> for Credentials {
    fn from(found: &ConnectionCredentials) -> Self {
        let groups = found.unix_group_ids().map(|groups| groups.to_vec()).unwrap_or_default();
        Self { uid: found.unix_user_id(), pid: found.process_id(), groups }
    }
}

/// Whether a user may do everything: root, or whoever runs the daemon.
pub fn is_privileged(uid: u32) -> bool {
    uid == 0 || uid == rustix::process::geteuid().as_raw()
}

pub async fn enquiries() -> zbus::Result<&'static Connection> {
    ENQUIRIES.get_or_try_init(Connection::system).await
}

async fn ask_bus(header: &Header<'_>) -> Option<Credentials> {
    let sender = header.sender()?;
    let ask = async {
        let connection = enquiries().await.ok()?;
        let bus = DBusProxy::builder(connection).cache_properties(CacheProperties::No).build().await.ok()?;
        bus.get_connection_credentials(sender.clone().into()).await.ok()
    };
    Some(Credentials::from(&timeout(ANSWER_TIMEOUT, ask).await.ok()??))
}
