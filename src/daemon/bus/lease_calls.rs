//! `Acquire` and `Release`: checks the caller's rights, and waits for the lease worker's answer.

use zbus::Connection;
use zbus::message::Header;

use super::access::{self, Caller};
use super::departure::departure;
use crate::api::{BUS_NAME, BusError, OBJECT_PATH};
use crate::daemon::service::handle::Service;
use crate::daemon::service::lease_inbox::{TURN_TIMEOUT, no_turn};
use crate::lease::{Depth, Receipt, Wanted};
use crate::model::{Fault, FaultKind, Lease, LeaseRequest, Viewer};

pub async fn acquire(
    service: &Service,
    request: LeaseRequest,
    connection: &Connection,
    header: &Header<'_>,
) -> Result<Lease, BusError> {
    let caller = Caller::admit(service, connection, header).await?;
    let (allowed, account) = tokio::join!(caller.require(access::LEASE), caller.account());
    allowed?;
    // Stop counting this call against the user's limits. It may wait for long, and the queue has limits of its own.
    drop(caller);
    let limit = request.wait.saturating_add(TURN_TIMEOUT);
    let receipt = service.lease_inbox.order(Wanted::Acquire(request), account?);
    let answer = tokio::select! {
        biased;
        answer = follow(receipt, connection, header) => return Ok(answer?),
        () = departure(connection, header) => Fault::new(FaultKind::Cancelled, "the caller has left"),
        () = tokio::time::sleep(limit) => no_turn(),
    };
    // The receipt has been dropped, so the next turn takes the request out of the queue.
    service.lease_inbox.ask_for_turn(Depth::Due);
    Err(answer.into())
}

/// Ends a lease. Its owner may, and so may whoever may apply a layout.
pub async fn release(
    service: &Service,
    lease: &str,
    connection: &Connection,
    header: &Header<'_>,
) -> Result<Lease, BusError> {
    let caller = Caller::admit(service, connection, header).await?;
    let account = caller.account().await?;
    let ask = async |of_anyone| {
        let receipt =
            service.lease_inbox.order(Wanted::Release { lease: lease.to_owned(), of_anyone }, account.clone());
        tokio::time::timeout(TURN_TIMEOUT, follow(receipt, connection, header)).await.map_err(|_| no_turn())?
    };
    match ask(caller.viewer() == Viewer::Root).await {
        Err(refusal) if refusal.kind == FaultKind::AccessDenied => {
            caller.require(access::APPLY).await.map_err(|error| error.with_message(refusal.message))?;
            Ok(ask(true).await?)
        }
        answer => Ok(answer?),
    }
}

/// Waits for the answer. Meanwhile it sends `Queued` to this caller, and to no other, for each new position.
async fn follow(mut receipt: Receipt, connection: &Connection, header: &Header<'_>) -> Result<Lease, Fault> {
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
