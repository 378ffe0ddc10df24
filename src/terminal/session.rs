//! What every command needs: a way to the engine, and the form of the output.

use crate::api::{Client, Connector, Endpoint};
use crate::model::Fault;

/// One run of a command.
pub struct Session<'a> {
    connector: &'a dyn Connector,
    pub endpoint: Endpoint,
    pub json: bool,
}

impl<'a> Session<'a> {
    pub fn new(connector: &'a dyn Connector, endpoint: Endpoint, json: bool) -> Self {
        Self { connector, endpoint, json }
    }

    /// The same session with another endpoint.
    pub fn at(&self, endpoint: Endpoint) -> Self {
        Self { endpoint, ..*self }
    }

    pub async fn client(&self) -> Result<Box<dyn Client>, Fault> {
        self.connect(&self.endpoint).await
    }

    /// A client of another endpoint than the command line's.
    pub async fn connect(&self, endpoint: &Endpoint) -> Result<Box<dyn Client>, Fault> {
        self.connector.connect(endpoint).await
    }
}
