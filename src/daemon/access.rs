//! Who is calling, and whether they may. Anyone may read; a change needs root or polkit.

use std::collections::HashMap;
use std::time::Duration;

use zbus::Connection;
use zbus::message::{Flags, Header};
use zbus::proxy::CacheProperties;
use zbus_polkit::policykit1::{AuthorityProxy, CheckAuthorizationFlags, Subject};

use super::service::ANSWER_TIMEOUT;
use crate::api::BusError;
use crate::model::{Fault, FaultKind};

pub const APPLY: &str = "org.nvidia.mig1.apply";
pub const REBOOT: &str = "org.nvidia.mig1.reboot";
pub const RESET_FAILED: &str = "org.nvidia.mig1.reset-failed";
pub const RELOAD: &str = "org.nvidia.mig1.reload";

const PROMPT_TIMEOUT: Duration = Duration::from_secs(240);

pub struct Caller<'a> {
    connection: &'a Connection,
    header: &'a Header<'a>,
    uid: Option<u32>,
    pid: Option<u32>,
}

impl<'a> Caller<'a> {
    pub async fn of(connection: &'a Connection, header: &'a Header<'a>) -> Self {
        let ids =
            |credentials: &zbus::fdo::ConnectionCredentials| (credentials.unix_user_id(), credentials.process_id());
        let from_bus = async {
            let bus =
                zbus::fdo::DBusProxy::builder(connection).cache_properties(CacheProperties::No).build().await.ok()?;
            bus.get_connection_credentials(header.sender()?.clone().into()).await.ok()
        };
        let (uid, pid) = if connection.is_bus() {
            tokio::time::timeout(ANSWER_TIMEOUT, from_bus).await.ok().flatten().as_ref().map(ids)
        } else {
            connection.peer_creds().await.ok().map(|credentials| ids(credentials))
        }
        .unwrap_or_default();
        Self { connection, header, uid, pid }
    }

    pub fn name(&self) -> String {
        let user = self.uid.map_or("an unknown user".to_owned(), |uid| format!("uid {uid}"));
        self.pid.filter(|pid| *pid != 0).map_or(user.clone(), |pid| format!("{user}, PID {pid}"))
    }

    pub async fn require(&self, action: &str) -> Result<(), BusError> {
        self.check(action, self.header.primary().flags().contains(Flags::ALLOW_INTERACTIVE_AUTH)).await
    }

    /// Never prompts.
    pub async fn holds(&self, action: &str) -> bool {
        self.check(action, false).await.is_ok()
    }

    async fn check(&self, action: &str, interactive: bool) -> Result<(), BusError> {
        // The peer-to-peer socket admits nobody else in the first place.
        if self.uid == Some(0) || !self.connection.is_bus() {
            return Ok(());
        }
        let ask = async {
            let authority =
                AuthorityProxy::builder(self.connection).cache_properties(CacheProperties::No).build().await?;
            let subject = Subject::new_for_message_header(self.header)
                .map_err(|error| zbus::Error::Failure(error.to_string()))?;
            let flags = if interactive {
                CheckAuthorizationFlags::ALLOW_USER_INTERACTION
            } else {
                CheckAuthorizationFlags::default()
            };
            authority.check_authorization(&subject, action, &HashMap::new(), flags, "").await
        };
        let refusal = |cause: &str| {
            format!("{} is not authorized ({cause}); use sudo, or have a polkit rule allow {action}", self.name())
        };
        let cause = match tokio::time::timeout(if interactive { PROMPT_TIMEOUT } else { ANSWER_TIMEOUT }, ask).await {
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
}
