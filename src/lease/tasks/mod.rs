//! The queue's tasks: the calls to the driver, to `/proc` and to the service manager. They decide nothing.

mod devices;
mod holders;
mod session;
mod units;

pub use session::OpenSession;

use super::queue::{Done, Task};
use super::site::Site;
use super::usage;
use crate::model::Fault;
use crate::store::Owner;

/// Runs a task to its end. Every call in it has a deadline, except for the lookup of an account.
pub fn run(site: &Site, session: &mut OpenSession, task: Task) -> Done {
    match task {
        Task::ReadAll => Done::ReadAll(session.call(site, |session| session.observe()).map_err(Fault::from)),
        Task::OnGpu(address, task) => {
            let (outcome, read) = devices::run(site, session, address, &task);
            Done::OnGpu(address, outcome, Some(read.map(Box::new)))
        }
        Task::FindHolders { leases, ignored } => Done::Holders(holders::of_leases(site, leases, &ignored)),
        Task::Signal { lease, is_kill, families, on_device, ignored } => {
            Done::Signalled(lease, site.host.stop_processes(&families, &on_device, &ignored, is_kill))
        }
        Task::StopMonitors(monitors) => Done::MonitorsStopped(units::stop_monitors(site, &monitors)),
        Task::StartMonitors(monitors) => {
            units::start(site, &monitors);
            Done::MonitorsStarted
        }
        Task::RestartService(process) => {
            units::restart_service(site, process);
            Done::ServiceRestarted
        }
        Task::Charge(charges) => {
            let written = usage::record(&site.store, &charges, site.host.now_usec());
            Done::Charged(
                written.inspect_err(|error| tracing::warn!("{error}")).map(|()| charges.len()).map_err(Fault::from),
            )
        }
        Task::LookUpOwners(mut owners) => {
            owners
                .retain(|owner: &Owner| site.host.user_name(owner.uid).is_some_and(|name| owner.is_renamed_to(&name)));
            Done::Orphans(owners)
        }
    }
}
