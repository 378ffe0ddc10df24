//! The agent's health and counters, and the HTTP server for `/livez`, `/readyz` and `/metrics`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::{Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::verdict::Reason;
use crate::kube::cluster::pause::LONGEST_PAUSE;
use crate::publish::prometheus::{MetricsPage, labels};

const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 64;
/// The longest that a pass can take if every wait in it runs to its deadline.
const LONGEST_PASS: Duration = LONGEST_PAUSE.saturating_add(Duration::from_hours(2));

/// What the three pages show.
#[derive(Debug, Default)]
pub struct Health {
    /// The last reason that was published.
    pub reason: Option<Reason>,
    /// Why the agent cannot work.
    pub problem: Option<String>,
    /// The start of the pass that is under way.
    pub busy_since: Option<Instant>,
    pub paused: bool,
    pub cordoned: bool,
    pub holds_slot: bool,
    pub jobs_succeeded: u32,
    pub jobs_failed: u32,
    pub evictions: u32,
    pub api_errors: u32,
    /// How long the last change kept the node cordoned.
    pub last_cordon: Duration,
}

impl Health {
    fn readiness(&self) -> Result<(), &str> {
        self.problem.as_deref().or(self.reason.is_none().then_some("the agent is starting")).map_or(Ok(()), Err)
    }

    /// Fails only for a fault that a restart would fix. An outage of the API server must not restart every agent.
    fn liveness(&self) -> Result<(), &str> {
        let is_stuck = self.busy_since.is_some_and(|since| since.elapsed() > LONGEST_PASS);
        if is_stuck { Err("the agent is stuck: its current pass has exceeded all its deadlines") } else { Ok(()) }
    }

    fn metrics(&self) -> String {
        let mut page = MetricsPage::new("migd_agent");
        page.single("ready", "Whether the agent reaches the API server and migd.", f64::from(self.readiness().is_ok()));
        let status = self.reason.map(|it| (labels(&[("reason", &it.to_string()), ("state", it.state())]), 1.0));
        page.family("status_info", "The reason on the Node's condition.", status);
        page.single("paused", "Whether the agent has paused the GPU Operator's pods.", f64::from(self.paused));
        page.single("cordoned", "Whether the agent keeps the node cordoned.", f64::from(self.cordoned));
        page.single("slot_held", "Whether the node holds a slot in the rollout.", f64::from(self.holds_slot));
        let jobs = [("success", self.jobs_succeeded), ("failure", self.jobs_failed)];
        let jobs = jobs.map(|(result, count)| (labels(&[("result", result)]), count.into()));
        page.family("jobs_total", "Jobs that this agent started, by result.", jobs);
        page.single("evictions_total", "Pods evicted.", f64::from(self.evictions));
        page.single(
            "api_errors_total",
            "Passes that ended with an error from the API server.",
            f64::from(self.api_errors),
        );
        let cordon = self.last_cordon.as_secs_f64();
        page.single("last_cordon_seconds", "How long the last change kept the node cordoned.", cordon);
        page.into_text()
    }

    fn page(&self, path: &str) -> Response<String> {
        let probe = |result: Result<(), &str>| match result {
            Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
            Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n")),
        };
        let (status, text) = match path {
            "/livez" => probe(self.liveness()),
            "/readyz" => probe(self.readiness()),
            "/metrics" => (StatusCode::OK, self.metrics()),
            _ => (StatusCode::NOT_FOUND, "the pages are /livez, /readyz and /metrics\n".to_owned()),
        };
        let mut response = Response::new(text);
        *response.status_mut() = status;
        let plain = header::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
        response.headers_mut().insert(header::CONTENT_TYPE, plain);
        response
    }
}

/// The agent's health, shared with its HTTP server. Serving a page calls neither the API server nor the daemon.
#[derive(Default)]
pub struct Monitor(watch::Sender<Health>);

impl Monitor {
    pub fn update(&self, change: impl FnOnce(&mut Health)) {
        self.0.send_modify(change);
    }

    /// Starts the server, which runs for as long as the process.
    pub async fn serve(&self, addresses: &[SocketAddr]) -> std::io::Result<()> {
        tokio::spawn(accept(TcpListener::bind(addresses).await?, self.0.subscribe()));
        Ok(())
    }
}

async fn accept(listener: TcpListener, health: watch::Receiver<Health>) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            sleep(CONNECTION_TIMEOUT / 10).await;
            continue;
        };
        let health = health.clone();
        let pages = hyper::service::service_fn(move |request: hyper::Request<_>| {
            std::future::ready(Ok::<_, Infallible>(health.borrow().page(request.uri().path())))
        });
        let exchange = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), pages);
        connections.spawn(timeout(CONNECTION_TIMEOUT, exchange));
    }
}
