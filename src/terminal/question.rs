//! A question that is answered with yes or no.

use std::io::{self, IsTerminal, Write};

use super::job::Interrupts;
use super::reply::tell;
use super::session::Session;

/// Whether someone is there to answer.
pub fn is_attended(session: &Session<'_>) -> bool {
    !session.json && io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Asks on the terminal. Anything but a yes, Ctrl-C included, is a no.
pub async fn confirm(question: &str) -> bool {
    let Ok(mut interrupts) = Interrupts::catch() else { return false };
    let _ = write!(io::stderr(), "{question} [y/N] ");
    // A plain thread, because the runtime would wait at exit for a blocking task that still reads.
    let (sender, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(io::stdin().lines().next()));
    let answer = tokio::select! {
        answer = answer => answer.ok().flatten().and_then(Result::ok),
        () = interrupts.next() => None,
    };
    if answer.is_none() {
        tell("");
    }
    answer.is_some_and(|answer| matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
