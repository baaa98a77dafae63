//! `/metrics` and `/healthz`, on a thread of their own.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::Registry;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::text::one_line;

/// Past this many, a new connection takes the place of the oldest, so that idle ones can keep no one out.
const MAX_CONNECTIONS: usize = 256;
const PATIENCE: Duration = Duration::from_secs(5);
/// An agent whose loop has not come round for this long is stuck.
const LONGEST_ROUND: Duration = Duration::from_secs(30);

/// What the agent's loop last said of itself.
#[derive(Clone)]
pub struct Health(Arc<Mutex<(Instant, Option<String>)>>);

impl Health {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new((Instant::now(), None))))
    }

    pub fn report(&self, problem: Option<String>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = (Instant::now(), problem);
    }

    fn problem(&self) -> Option<String> {
        let (reported, problem) = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if reported.elapsed() > LONGEST_ROUND {
            return Some(format!("the agent has stood still for {} s", reported.elapsed().as_secs()));
        }
        problem
    }
}

/// It stops listening when dropped.
pub struct Server {
    pub address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl Server {
    pub fn start(address: SocketAddr, registry: Registry, health: Health) -> io::Result<Self> {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let (stop, stopped) = oneshot::channel();
        std::thread::Builder::new().name("server".into()).spawn(move || -> io::Result<()> {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                tokio::spawn(serve(TcpListener::from_std(listener)?, registry, health));
                let _ = stopped.await;
                Ok(())
            })
        })?;
        Ok(Self { address, _stop: stop })
    }
}

async fn serve(listener: TcpListener, registry: Registry, health: Health) {
    let mut connections: VecDeque<JoinHandle<_>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(PATIENCE / 10).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
        }
        let registry = registry.clone();
        let health = health.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &registry, &health)))
        });
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        connections.push_back(tokio::spawn(tokio::time::timeout(PATIENCE, connection)));
    }
}

fn answer(path: &str, registry: &Registry, health: &Health) -> Response<String> {
    let (status, body) = match (path, health.problem()) {
        ("/metrics", _) => (StatusCode::OK, super::metrics::render(registry)),
        ("/healthz", None) => (StatusCode::OK, "ok\n".into()),
        ("/healthz", Some(problem)) => (StatusCode::SERVICE_UNAVAILABLE, one_line(&problem) + "\n"),
        _ => (StatusCode::NOT_FOUND, "There are /metrics and /healthz.\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    response
}
