//! The socket, the two threads, and shutting down.

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::pin::pin;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use axum::Router;
use ferl_base::{Error, Result};
use ferl_protocol::StreamingSampler;
use futures_util::future::{Either, select};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::access::{Access, AccessPolicy};
use crate::routes::{FindBackend, LARGE_REQUESTS, router};
use crate::{ServedModel, engine};

/// How long clients have to read their last responses, once the server stops.
const SHUTDOWN_TIME: Duration = Duration::from_secs(2);
/// The pause after a failed `accept`, as when there are no file descriptors left.
const RETRY: Duration = Duration::from_millis(100);
/// How many prompts are encoded at once. Each takes many times its size in memory.
const ENCODERS: usize = LARGE_REQUESTS + 1;

/// A bound socket. Clients that connect before [`run`](Self::run) wait for it.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    /// The host's name as the user gave it.
    host: String,
}

impl Server {
    /// Port 0 takes any that is free.
    pub fn bind(host: &str, port: u16) -> Result<Self> {
        let bind = || {
            let listener = TcpListener::bind((host, port))?;
            listener.set_nonblocking(true)?;
            let address = listener.local_addr()?;
            Ok(Self { listener, address, host: host.to_owned() })
        };
        bind().map_err(|error: io::Error| {
            let (subject, remedy) = match error.kind() {
                io::ErrorKind::AddrInUse | io::ErrorKind::PermissionDenied => {
                    ("--port", "choose another port, or 0 for any that is free")
                }
                _ => ("--host", "give one of this machine's addresses"),
            };
            let cause = format!("cannot listen on {host}, port {port}: {error}");
            Error::new(subject, cause, remedy)
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `should_stop`, which is asked between forward passes, or until the sampler fails.
    /// Requests that are still open then get an error.
    pub fn run(
        self,
        model: ServedModel,
        access: Access,
        sampler: &mut (impl StreamingSampler + ?Sized),
        should_stop: impl Fn() -> bool,
    ) -> Result<()> {
        let (client, engine) = engine::channel();
        let _http =
            self.listen(model, access, Box::new(move |path| Some((client.clone(), path))))?;
        engine.run(sampler, should_stop)
    }

    pub(crate) fn listen(
        self,
        model: ServedModel,
        access: Access,
        find: FindBackend,
    ) -> Result<HttpThread> {
        let policy = AccessPolicy::new(access.api_key, &self.host, self.address.ip());
        let routes = router(model, policy, access.max_requests, access.images, find);
        let failed = |error| {
            let remedy = "raise the limits on open files and threads (ulimit -n, ulimit -u)";
            Error::new("server", format!("cannot start: {error}"), remedy)
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(ENCODERS)
            .build()
            .map_err(failed)?;
        let listener = runtime
            .block_on(async { tokio::net::TcpListener::from_std(self.listener) })
            .map_err(failed)?;
        let (running, stopped) = oneshot::channel();
        let thread = thread::Builder::new()
            .name("ferl-http".into())
            .spawn(move || runtime.block_on(accept(listener, routes, stopped)))
            .map_err(failed)?;
        Ok(HttpThread(Some((running, thread))))
    }
}

/// The thread that serves connections, until this is dropped.
pub(crate) struct HttpThread(Option<(oneshot::Sender<Infallible>, JoinHandle<()>)>);

impl Drop for HttpThread {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.0.take() {
            drop(running);
            // Its panic has been reported, and has stopped the engine.
            let _ = thread.join();
        }
    }
}

/// `axum::serve` gives hyper no timer, so it would never close a connection that sends no request.
async fn accept(
    listener: tokio::net::TcpListener,
    routes: Router,
    mut stopped: oneshot::Receiver<Infallible>,
) {
    let connections = GracefulShutdown::new();
    while let Either::Right((accepted, _)) = select(&mut stopped, pin!(listener.accept())).await {
        let Ok((socket, _)) = accepted else {
            sleep(RETRY).await;
            continue;
        };
        // Each token is sent at once. Should this fail, they are only sent later.
        let _ = socket.set_nodelay(true);
        let service = TowerToHyperService::new(routes.clone());
        // When a client disconnects, hyper drops its response, and with it its `TokenStream`.
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .serve_connection(TokioIo::new(socket), service);
        tokio::spawn(connections.watch(connection));
    }
    drop(listener);
    let _ = timeout(SHUTDOWN_TIME, connections.shutdown()).await;
}
