//! Accepting connections, until a shutdown.

use std::io::{self, ErrorKind};
use std::time::Duration;

use axum::Router;
use futures_util::TryFutureExt;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use crate::activity::Activity;
use crate::limits;

/// The connections that are open.
struct Open(Vec<(Activity, JoinHandle<hyper::Result<()>>)>);

impl Open {
    /// Waits for a new one, and makes room if there are `most` already, or no descriptors are left.
    async fn accept(&mut self, listener: &TcpListener, most: usize) -> TcpStream {
        let stream = loop {
            match listener.accept().await {
                Ok((stream, _)) => break stream,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(_) => self.close_one().await,
            }
        };
        while self.count() >= most {
            self.close_one().await;
        }
        stream
    }

    fn count(&mut self) -> usize {
        self.0.retain(|(_, task)| !task.is_finished());
        self.0.len()
    }

    /// Closes the one whose client has been silent longest, or else waits a little.
    async fn close_one(&mut self) {
        let silent = (0..self.count()).filter_map(|at| Some((self.0[at].0.silent_since()?, at)));
        match silent.min().filter(|(since, _)| since.elapsed() > limits::GRACE) {
            Some((_, index)) => {
                let (_, task) = self.0.swap_remove(index);
                task.abort();
                let _ = task.await;
            }
            None => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}

/// With the standard library's short backlog, a burst makes some clients wait a second to try again.
fn listen(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    blockdraft_system::set_backlog(&listener, limits::BACKLOG)?;
    TcpListener::from_std(listener)
}

/// After `stop`, new connections are refused, and open ones have `drain` to finish their replies.
pub(crate) async fn serve(
    listener: std::net::TcpListener,
    router: Router,
    most: usize,
    stop: impl Future<Output = ()>,
    drain: Duration,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, graceful, mut http) =
        (listen(listener)?, GracefulShutdown::new(), http1::Builder::new());
    http.timer(TokioTimer::new()).header_read_timeout(limits::HEADER_TIME);
    http.max_buf_size(limits::HEADER_BYTES);
    let (mut stop, mut open) = (std::pin::pin!(stop), Open(Vec::new()));
    loop {
        let stream = tokio::select! {
            biased;
            () = &mut stop => break,
            stream = open.accept(&listener, most) => stream,
        };
        let _ = stream.set_nodelay(true);
        let (routes, activity) = (TowerToHyperService::new(router.clone()), Activity::new());
        let watcher = activity.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let watcher = watcher.clone();
            let response = routes.call(request.map(|body| watcher.request(body)));
            response.map_ok(move |response| response.map(|body| watcher.response(body)))
        });
        let connection = http.serve_connection(TokioIo::new(stream), service);
        open.0.push((activity, tokio::spawn(graceful.watch(connection))));
    }
    drop(listener);
    let _ = tokio::time::timeout(drain, graceful.shutdown()).await;
    Ok(())
}
