//! Accepting connections, until a shutdown.

use std::io;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

use crate::limits;

/// After `stop`, new connections are refused, and open ones have `drain` to finish their replies.
pub(crate) async fn serve(
    listener: std::net::TcpListener,
    router: Router,
    stop: impl Future<Output = ()>,
    drain: Duration,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, open, mut http) =
        (TcpListener::from_std(listener)?, GracefulShutdown::new(), http1::Builder::new());
    http.timer(TokioTimer::new()).header_read_timeout(limits::HEADER_TIME);
    let mut stop = std::pin::pin!(stop);
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut stop => break,
            accepted = listener.accept() => accepted,
        };
        let Ok((stream, _)) = accepted else {
            // Most likely there are no descriptors left, until some connection closes.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(open.watch(http.serve_connection(TokioIo::new(stream), service)));
    }
    drop(listener);
    let _ = tokio::time::timeout(drain, open.shutdown()).await;
    Ok(())
}
