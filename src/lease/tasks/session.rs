//! A driver session that goes from one task to the next.

use std::sync::Arc;

use crate::gpu::{DriverError, LazySession, Session};
use crate::lease::site::Site;
use crate::store::Lock;

/// A session, and the share of the lease lock that keeps a job from needing the driver to itself meanwhile.
pub struct OpenSession {
    session: LazySession,
    // After the session, so that it is closed before a job goes on.
    _lock: Option<Arc<Lock>>,
}

impl OpenSession {
    /// A session that opens at its first call.
    pub fn new(lock: Option<Arc<Lock>>) -> Self {
        Self { session: LazySession::default(), _lock: lock }
    }

    pub fn call<T>(
        &mut self,
        site: &Site,
        call: impl FnOnce(&mut dyn Session) -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        self.session.call(&*site.driver, call)
    }

    /// Closes every handle. The next call opens a new session.
    pub fn close(&mut self) {
        self.session.close();
    }

    pub fn if_open(self) -> Option<Self> {
        self.session.is_open().then_some(self)
    }
}
