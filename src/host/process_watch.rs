//! Waits for a process to end, without polling.

use std::collections::BTreeMap;
use std::io;

use futures_util::FutureExt;
use futures_util::future::select_all;
use tokio::net::unix::pipe::Receiver;

use super::processes::pidfd;
use crate::model::ProcessId;

/// A pidfd for each of some processes, or `None` for a process that has ended already. A pidfd is held as a pipe's end,
/// because that is tokio's one safe type for a descriptor that can be polled.
#[derive(Default)]
pub struct ProcessWatch(BTreeMap<ProcessId, Option<Receiver>>);

impl ProcessWatch {
    /// Watches these processes and no others. After an error, some are not watched.
    pub fn follow(&mut self, processes: &[ProcessId]) -> io::Result<()> {
        self.0.retain(|process, _| processes.contains(process));
        for process in processes {
            if !self.0.contains_key(process) {
                self.0.insert(*process, pidfd(*process)?.map(Receiver::from_owned_fd_unchecked).transpose()?);
            }
        }
        Ok(())
    }

    /// Returns when one has ended, which is then no longer watched.
    pub async fn ended(&mut self) {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        let ends = self.0.iter().map(|(process, pidfd)| {
            async move {
                if let Some(pidfd) = pidfd {
                    let _ = pidfd.readable().await;
                }
                *process
            }
            .boxed()
        });
        let process = select_all(ends).await.0;
        self.0.remove(&process);
    }
}
