//! `migctl slurm`, which Slurm runs around each job.

use clap::Subcommand;
use serde_json::json;

use crate::model::Fault;
use crate::slurm::jobs;
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;

#[derive(Subcommand)]
pub enum Hook {
    /// Make the devices of the job that starts. If the driver fails, drain the node with the cause
    Prolog {
        /// Wait here for as long as it takes. A prolog that has to wait starts itself again with this
        #[arg(long, hide = true)]
        in_background: bool,
    },
    /// End the job's leases. Always exits with 0, so that Slurm never drains the node for it
    Epilog,
    /// Print the line that gives a task its CUDA_VISIBLE_DEVICES
    TaskProlog,
    /// End the leases of jobs that the controller no longer has, every 30 seconds. migd-slurm-sweep.service runs it
    Sweep,
}

impl Hook {
    pub async fn run(self, session: &Session<'_>) -> Result<Reply, Fault> {
        Ok(match self {
            Self::Prolog { in_background } => jobs::prolog(session, in_background).await.map(|()| Reply::done(""))?,
            Self::Epilog => Reply::done("").warnings(jobs::epilog(session).await.err().map(|it| it.message).as_slice()),
            Self::TaskProlog => match jobs::task_prolog(session).await {
                Ok(uuids) => {
                    Reply::done(uuids.map(|it| format!("export CUDA_VISIBLE_DEVICES={it}")).unwrap_or_default())
                }
                // Slurm shows the user only what follows `print`.
                Err(fault) => {
                    let text = format!("print migd: {}", fault.message.replace('\n', "; "));
                    Reply::new(&json!({ "error": fault }), text).code(fault.kind.exit_code())
                }
            },
            Self::Sweep => {
                jobs::keep_sweeping(session).await;
                Reply::done("")
            }
        })
    }
}
