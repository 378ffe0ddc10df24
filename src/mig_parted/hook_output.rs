//! Captures the end of a hook's output, in bounded memory.

use std::future::pending;
use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

/// How much of the output is kept. Everything before that is discarded.
const KEPT_BYTES: usize = 2000;
/// The size of a pipe's buffer on Linux, with the largest page size.
const PIPE_BYTES: usize = 1 << 20;

/// The reading end of a hook's standard output and error.
pub struct HookOutput {
    pipe: Receiver,
    tail: Vec<u8>,
}

impl HookOutput {
    /// Returns the reader, and the writing end to give to the hook.
    pub fn open() -> io::Result<(Self, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        Ok((Self { pipe: Receiver::from_owned_fd(reader.into())?, tail: Vec::new() }, writer))
    }

    /// Reads the output while the hook runs. It never returns, so run it beside the wait for the hook.
    pub async fn read<T>(&mut self) -> T {
        let mut buffer = vec![0; PIPE_BYTES];
        while let Ok(count @ 1..) = self.pipe.read(&mut buffer).await {
            self.keep(&buffer[..count]);
        }
        pending().await
    }

    /// Returns the end of the output. Call it once the hook has exited.
    pub fn finish(mut self) -> String {
        let mut buffer = vec![0; PIPE_BYTES];
        let count = rustix::io::read(&self.pipe, &mut buffer[..]).unwrap_or(0);
        self.keep(&buffer[..count]);
        if rustix::io::read(&self.pipe, &mut buffer[..]) != Ok(0) {
            // If this fails, the pipe closes and that service's next write fails.
            let _ = discard_the_rest(self.pipe);
        }
        String::from_utf8_lossy(&self.tail).into_owned()
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(KEPT_BYTES));
    }
}

/// Hands the pipe to a `cat` that outlives this process. A service that the hook started still has the pipe open, and
/// SIGPIPE would kill it if nobody read. `cat` exits when the service does.
fn discard_the_rest(pipe: Receiver) -> io::Result<()> {
    let mut cat = Command::new("/bin/cat");
    cat.stdin(pipe.into_blocking_fd()?).stdout(Stdio::null()).stderr(Stdio::null());
    cat.current_dir("/").process_group(0).spawn().map(drop)
}
