//! Serves a model on port 8080, until the process is killed.

use std::net::TcpListener;

use blockdraft_runtime::{Checkpoint, Engine};
use blockdraft_server::Server;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Checkpoint::open(blockdraft_testkit::fixture("llama"))?;
    let mut engine = Engine::builder(&model).lookup().parallel(4).checkpoints(8).build()?;
    let server = Server::new("tiny").drafters(vec!["lookup".to_owned()]);
    Ok(server.serve(&mut engine, TcpListener::bind("127.0.0.1:8080")?, std::future::pending())?)
}
