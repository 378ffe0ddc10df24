//! What every requested job does first.

use super::recover::recover;
use crate::engine::context::Context;
use crate::engine::holders::Holders;
use crate::engine::job::state::Job;
use crate::engine::reboot_terms::RebootTerms;
use crate::engine::request::proposal;
use crate::engine::request::services::Revival;
use crate::engine::{ignored, leases};
use crate::model::{Fault, JobKind, Request, Requester};

/// Ends any interrupted job, takes the lock for a new one, and reads the GPUs.
pub fn open<'e>(context: &'e Context, kind: JobKind, request: &Request, by: &Requester) -> Result<Job<'e>, Fault> {
    let settings = context.sources.settings()?;
    let reboot_terms = RebootTerms::of_request(&*context.host, &settings, request, by);
    ignored::check_keep_running(&*context.host, &settings.clients, &request.keep_running)?;
    recover(context)?;
    leases::end_what_is_over(context);
    let mut job = Job::new(context, settings, kind, &by.name)?;
    job.guard().flush()?;
    job.require_no_other()?;
    if kind.is_layout_job() {
        job.choice.get()?;
    }

    job.reboot_terms = reboot_terms;
    job.services.revival = Revival::of(request);
    job.holders = Holders::new(context, &job.settings, request);
    job.record.permissions = proposal::permissions(request, &job.holders);
    job.take_holders();
    job.observe()?;
    Ok(job)
}
