//! The calls that change leases: checks the caller's rights, and waits for the queue's answer.

use tokio::time::timeout;
use zbus::Connection;
use zbus::message::Header;

use super::access::{self, Caller};
use super::departure::{departure, is_present};
use crate::api::{BUS_NAME, BusError, OBJECT_PATH, check_lease_word};
use crate::daemon::service::handle::{ANSWER_TIMEOUT, FOR_EVER, Service};
use crate::daemon::service::lease_watch::{LEASE_TIMEOUT, lease_timeout};
use crate::device_filter;
use crate::host::accounts;
use crate::lease::Receipt;
use crate::lease::queue::Wanted;
use crate::model::{Fault, FaultKind, Lease, LeaseRequest, Viewer};

pub async fn acquire(
    service: &Service,
    request: LeaseRequest,
    connection: &Connection,
    header: &Header<'_>,
) -> Result<Option<Lease>, BusError> {
    let caller = Caller::admit(service, connection, header).await?;
    let action = if request.user.is_some() || request.job.is_some() { access::APPLY } else { access::LEASE };
    let (allowed, account) = tokio::join!(caller.require(action), caller.account());
    allowed?;
    // Stop counting this call against the user's limits. It may wait for long, and the queue has limits of its own.
    drop(caller);
    let mut owner = account?;
    if let Some(user) = request.user.clone() {
        let slow = |_| Fault::new(FaultKind::Busy, "the directory of users does not answer; try again");
        let found = timeout(ANSWER_TIMEOUT, service.blocking(move |_| accounts::find_user(&user))).await;
        (owner.uid, owner.user) = found.map_err(slow)??;
    }
    let (limit, is_bound) = (request.wait.saturating_add(LEASE_TIMEOUT), request.bind);
    let mut receipt = service.engine.lease_keeper().ask(owner, Wanted::Acquire(request));
    let left = || Fault::new(FaultKind::Cancelled, "the caller has left, or the bus cannot say that it has not");
    let lease = tokio::select! {
        biased;
        answer = follow(&mut receipt, connection, header) => answer?,
        () = departure(connection, header) => return Err(left().into()),
        () = tokio::time::sleep(limit), if limit < FOR_EVER => return Err(lease_timeout().into()),
    };
    // A lease that is bound to a process ends with that. Any other would stay for ever.
    if !is_bound && !is_present(connection, header).await {
        return Err(left().into());
    }
    receipt.confirm();
    Ok(lease)
}

pub async fn release(
    service: &Service,
    lease: &str,
    force: bool,
    connection: &Connection,
    header: &Header<'_>,
) -> Result<(), BusError> {
    let lease = check_lease_word(lease)?;
    let wanted = |is_admin| Wanted::Release { lease: lease.to_owned(), is_admin, force };
    change(service, wanted, connection, header).await.map(drop)
}

/// Acts on a lease. Its owner may, and so may whoever may apply a layout. `wanted` is told whether the caller has that
/// right.
pub async fn change(
    service: &Service,
    wanted: impl Fn(bool) -> Wanted,
    connection: &Connection,
    header: &Header<'_>,
) -> Result<Option<Lease>, BusError> {
    let caller = Caller::admit(service, connection, header).await?;
    let account = caller.account().await?;
    let ask = async |is_admin| {
        let mut receipt = service.engine.lease_keeper().ask(account.clone(), wanted(is_admin));
        receipt.confirm();
        timeout(LEASE_TIMEOUT, follow(&mut receipt, connection, header)).await.map_err(|_| lease_timeout())?
    };
    match ask(caller.viewer() == Viewer::Root).await {
        Err(refusal) if refusal.kind == FaultKind::AccessDenied => {
            caller.require(access::APPLY).await.map_err(|error| error.with_message(refusal.message))?;
            Ok(ask(true).await?)
        }
        answer => Ok(answer?),
    }
}

pub async fn confine_to_job(service: &Service, connection: &Connection, header: &Header<'_>) -> Result<(), BusError> {
    let caller = Caller::admit(service, connection, header).await?;
    let Some(pid) = caller.pid() else { return Ok(()) };
    let failure =
        |error| Fault::new(FaultKind::NoPermission, format!("cannot confine it: {error}; see `migctl doctor`"));
    Ok(service.blocking(move |_| device_filter::confine(pid)).await.map_err(failure)?)
}

/// Waits for the answer. Meanwhile it sends `Queued` to this caller, and to no other, for each new position.
async fn follow(receipt: &mut Receipt, connection: &Connection, header: &Header<'_>) -> Result<Option<Lease>, Fault> {
    loop {
        tokio::select! {
            biased;
            answer = &mut receipt.answer => {
                return answer.map_err(|_| Fault::new(FaultKind::NoDaemon, "migd is stopping; try again in a moment"))?;
            }
            Ok(()) = receipt.position.changed() => {
                let (caller, position) = (header.sender().map(|name| name.as_str()), *receipt.position.borrow());
                let _ = connection.emit_signal(caller, OBJECT_PATH, BUS_NAME, "Queued", &position).await;
            }
        }
    }
}
