//! A driver session that opens at its first call.

use super::driver::{Driver, DriverError, DriverErrorKind, Session};

/// A session that opens when a call needs it, and opens anew after an error has ended it.
#[derive(Default)]
pub struct LazySession(Option<Box<dyn Session>>);

impl LazySession {
    pub fn call<T>(
        &mut self,
        driver: &dyn Driver,
        call: impl FnOnce(&mut dyn Session) -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        use DriverErrorKind::{NotLoaded, SessionLost, VersionMismatch};
        let mut session = self.0.take().map_or_else(|| driver.open(), Ok)?;
        let answer = call(session.as_mut());
        if !answer.as_ref().is_err_and(|error| matches!(error.kind, SessionLost | NotLoaded | VersionMismatch)) {
            self.0 = Some(session);
        }
        answer
    }

    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    /// Closes every handle. The next call opens a new session.
    pub fn close(&mut self) {
        self.0 = None;
    }
}
