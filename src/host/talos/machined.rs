//! The five calls of machined's gRPC API that migd makes, with only the fields that it uses.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::MetadataValue;
use tonic::transport::{Channel, Endpoint};

use crate::host::Verb;
use crate::model::{Fault, FaultKind};

/// The deadline of a call. A stop is answered once the service is gone, and Talos gives it 10 s.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The lowest role that may stop services and reboot.
const ROLE: &str = "os:operator";
/// The mode of a reboot. The default mode uses kexec, which skips the firmware's device reset and so leaves a MIG mode
/// pending.
const POWERCYCLE: i32 = 1;

#[derive(Clone, prost::Message)]
struct ServiceListResponse {
    #[prost(message, repeated, tag = "1")]
    messages: Vec<ServiceList>,
}

#[derive(Clone, prost::Message)]
struct ServiceList {
    #[prost(message, repeated, tag = "2")]
    services: Vec<Service>,
}

/// A service as machined lists it.
#[derive(Clone, prost::Message)]
pub struct Service {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub state: String,
    #[prost(message, optional, tag = "3")]
    pub events: Option<Events>,
}

/// A service's events, the oldest first.
#[derive(Clone, prost::Message)]
pub struct Events {
    #[prost(message, repeated, tag = "1")]
    pub events: Vec<Event>,
}

#[derive(Clone, prost::Message)]
pub struct Event {
    #[prost(string, tag = "1")]
    pub msg: String,
}

#[derive(Clone, prost::Message)]
struct ServiceRequest {
    #[prost(string, tag = "1")]
    id: String,
}

#[derive(Clone, prost::Message)]
struct RebootRequest {
    #[prost(int32, tag = "1")]
    mode: i32,
}

/// A client of machined.
pub struct Machined {
    socket: PathBuf,
    channel: Channel,
}

impl Machined {
    /// A client that connects at its first call.
    pub fn new(socket: &Path) -> Result<Self, Fault> {
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display())).map_err(|error| {
            Fault::new(FaultKind::Unit, format!("{} is not a socket path: {error}", socket.display()))
        })?;
        Ok(Self { socket: socket.to_owned(), channel: endpoint.connect_lazy() })
    }

    pub async fn services(&self) -> Result<Vec<Service>, Fault> {
        let response: ServiceListResponse = self.call("/machine.MachineService/ServiceList", ()).await?;
        Ok(response.messages.into_iter().flat_map(|list| list.services).collect())
    }

    pub async fn request(&self, verb: Verb, id: &str) -> Result<(), Fault> {
        let method = match verb {
            Verb::Stop => "/machine.MachineService/ServiceStop",
            Verb::Start | Verb::QueueStart => "/machine.MachineService/ServiceStart",
            Verb::Restart | Verb::RunHook => "/machine.MachineService/ServiceRestart",
        };
        self.call(method, ServiceRequest { id: id.to_owned() }).await
    }

    pub async fn power_cycle(&self) -> Result<(), Fault> {
        self.call("/machine.MachineService/Reboot", RebootRequest { mode: POWERCYCLE }).await
    }

    async fn call<Request, Response>(&self, method: &'static str, message: Request) -> Result<Response, Fault>
    where
        Request: prost::Message + 'static,
        Response: prost::Message + Default + 'static,
    {
        let mut request = tonic::Request::new(message);
        request.metadata_mut().insert("talos-role", MetadataValue::from_static(ROLE));
        let mut client = tonic::client::Grpc::new(self.channel.clone());
        let call = async {
            client.ready().await.map_err(|error| tonic::Status::from_error(error.into()))?;
            client.unary(request, PathAndQuery::from_static(method), tonic_prost::ProstCodec::default()).await
        };
        let cause = match tokio::time::timeout(CALL_TIMEOUT, call).await {
            Ok(Ok(response)) => return Ok(response.into_inner()),
            Ok(Err(status)) => format!("{} ({:?})", status.message(), status.code()),
            Err(_) => format!("no answer in {}", humantime::format_duration(CALL_TIMEOUT)),
        };
        let socket = self.socket.display();
        Err(Fault::new(FaultKind::Unit, format!("machined at {socket}: {cause}; see `talosctl logs machined`")))
    }
}
