//! The interface `org.nvidia.Mig1.Job`. One object serves every job path from the history, so a result can still be
//! read after the daemon has restarted.

use zbus::message::Header;
use zbus::object_server::SignalEmitter;
use zbus::{Connection, fdo};

use super::access::{self, Caller};
use super::interface::json;
use crate::api::{self, BusError};
use crate::daemon::service::handle::Service;
use crate::daemon::service::requests::JobView;
use crate::model::{Fault, FaultKind, JobReport, Phase, Viewer};

/// The object behind every job path.
pub struct Jobs(pub Service);

/// The properties of one job. The result and the error are empty while it runs.
#[derive(Default)]
pub struct JobProperties {
    pub layout: String,
    pub phase: String,
    pub progress: f64,
    pub activity: String,
    pub result: String,
    pub error: String,
    pub error_name: String,
}

impl JobProperties {
    pub fn of(state: &JobView) -> Self {
        // D-Bus strings cannot hold a NUL.
        let text = |text: &str| text.replace('\0', "");
        match state {
            JobView::Running(job) => Self {
                layout: text(&job.layout),
                phase: job.phase.to_string(),
                progress: job.fraction,
                activity: text(&job.activity),
                ..Self::default()
            },
            JobView::Ended(report) => Self {
                layout: text(&report.layout),
                phase: Phase::Done.to_string(),
                progress: 1.0,
                activity: String::new(),
                result: report.result.to_string(),
                error: report.fault().map(|fault| text(&fault.message)).unwrap_or_default(),
                error_name: report.fault().map(|fault| BusError::name_of(fault.kind)).unwrap_or_default(),
            },
        }
    }
}

impl Jobs {
    async fn find(&self, object: &SignalEmitter<'_>) -> fdo::Result<JobView> {
        let id = api::job_id(object.path())
            .ok_or_else(|| fdo::Error::UnknownObject("that is not a job's path".to_owned()))?;
        // The caller is not known here, so reading the history counts as a call of a user other than root.
        self.0.job(id, &Viewer::Anyone).await.map_err(|fault| fdo::Error::UnknownObject(fault.message))
    }

    async fn properties(&self, object: &SignalEmitter<'_>) -> fdo::Result<JobProperties> {
        Ok(JobProperties::of(&self.find(object).await?))
    }
}

fn called_job(header: &Header<'_>) -> Result<u64, Fault> {
    let id = header.path().and_then(|path| api::job_id(path));
    id.ok_or_else(|| Fault::new(FaultKind::NoJob, "that is not a job's path; read CurrentJob"))
}

#[zbus::interface(name = "org.nvidia.Mig1.Job", introspection_docs = false)]
impl Jobs {
    async fn cancel(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        caller.require(access::APPLY).await?;
        Ok(self.0.cancel(Some(called_job(&header)?), caller.requester().await).await?)
    }

    #[zbus(out_args("json"))]
    async fn wait(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let (caller, id) = (Caller::admit(&self.0, connection, &header).await?, called_job(&header)?);
        Ok(json(&match self.0.job(id, &caller.viewer()).await? {
            JobView::Running(_) => self.0.follow(id, &|_| ()).await?,
            JobView::Ended(report) => JobReport::clone(&report),
        }))
    }

    #[zbus(property)]
    async fn layout(&self, #[zbus(signal_emitter)] object: SignalEmitter<'_>) -> fdo::Result<String> {
        Ok(self.properties(&object).await?.layout)
    }

    #[zbus(property)]
    async fn phase(&self, #[zbus(signal_emitter)] object: SignalEmitter<'_>) -> fdo::Result<String> {
        Ok(self.properties(&object).await?.phase)
    }

    #[zbus(property)]
    async fn progress(&self, #[zbus(signal_emitter)] object: SignalEmitter<'_>) -> fdo::Result<f64> {
        Ok(self.properties(&object).await?.progress)
    }

    #[zbus(property)]
    async fn activity(&self, #[zbus(signal_emitter)] object: SignalEmitter<'_>) -> fdo::Result<String> {
        Ok(self.properties(&object).await?.activity)
    }

    #[zbus(property)]
    async fn result(&self, #[zbus(signal_emitter)] object: SignalEmitter<'_>) -> fdo::Result<String> {
        Ok(self.properties(&object).await?.result)
    }

    #[zbus(property)]
    async fn error(&self, #[zbus(signal_emitter)] object: SignalEmitter<'_>) -> fdo::Result<String> {
        Ok(self.properties(&object).await?.error)
    }

    #[zbus(property)]
    async fn error_name(&self, #[zbus(signal_emitter)] object: SignalEmitter<'_>) -> fdo::Result<String> {
        Ok(self.properties(&object).await?.error_name)
    }

    #[zbus(property(emits_changed_signal = "invalidates"))]
    async fn report(&self, #[zbus(signal_emitter)] object: SignalEmitter<'_>) -> fdo::Result<String> {
        Ok(match self.find(&object).await? {
            JobView::Running(_) => String::new(),
            JobView::Ended(report) => json(report.as_ref()),
        })
    }
}
