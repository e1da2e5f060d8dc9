//! Downloads, from a stand-in hub on the loopback interface.

mod common;

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use blockdraft_testkit::fixture;
use common::{Expect, blockdraft};
use serde_json::json;
use tempfile::TempDir;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// Hangs up halfway through the weights.
    CutWeights,
    /// Answers the weights with an error page.
    ErrorPage,
    /// Refuses every request.
    Closed,
}

/// Serves the fixture model as `tiny/folder` and as `tiny/gguf`.
struct Hub {
    endpoint: String,
    fault: Arc<Mutex<Fault>>,
    home: TempDir,
}

impl Hub {
    fn start() -> Hub {
        let (listener, fault) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Fault::None)));
        let hub = Hub {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            fault: fault.clone(),
            home: TempDir::new().unwrap(),
        };
        std::thread::spawn(move || {
            listener
                .incoming()
                .for_each(|stream| _ = respond(stream.unwrap(), *fault.lock().unwrap()))
        });
        hub
    }

    fn generate(&self, model: &str, fault: Fault) -> Command {
        *self.fault.lock().unwrap() = fault;
        let mut command =
            blockdraft(&format!("generate --prompt hi --max-tokens 4 --model {model}"));
        command.env_clear().env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.home.path());
        command
    }
}

fn respond(mut stream: TcpStream, fault: Fault) -> std::io::Result<()> {
    let head: Vec<String> = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let [method, path, ..] = head[0].split([' ', '?']).collect::<Vec<_>>()[..] else {
        return Ok(());
    };
    let read = |name: &str| std::fs::read(fixture("llama").join(name)).ok();
    let body = match path {
        "/api/models/tiny/gguf" => {
            let files = ["README.md", "tiny-BF16.gguf", "tiny-Q8_0.gguf"]
                .map(|name| json!({ "rfilename": name }));
            Some(json!({ "id": "tiny/gguf", "siblings": files }).to_string().into_bytes())
        }
        "/tiny/gguf/resolve/main/tiny-BF16.gguf" => read("model.gguf"),
        _ => path.strip_prefix("/tiny/folder/resolve/main/").and_then(read),
    };
    let is_weights = method == "GET" && path.ends_with(".safetensors");
    let (status, body) = match body {
        _ if fault == Fault::Closed => (403, Vec::new()),
        Some(_) if is_weights && fault == Fault::ErrorPage => {
            (403, b"<html>Forbidden</html>".to_vec())
        }
        Some(body) => (200, body),
        None => (404, Vec::new()),
    };
    let (etag, commit, len) = (path.replace(['/', '.'], ""), "a".repeat(40), body.len());
    write!(
        stream,
        "HTTP/1.1 {status} -\r\nETag: \"{etag}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {len}\r\nConnection: close\r\n\r\n"
    )?;
    let sent = if method == "HEAD" {
        0
    } else if is_weights && fault == Fault::CutWeights {
        len / 2
    } else {
        len
    };
    stream.write_all(&body[..sent])
}

fn local_tokens(model: &str) -> serde_json::Value {
    blockdraft(&format!("generate --prompt hi --max-tokens 4 --model {model}")).json()["token_ids"]
        .take()
}

#[test]
fn a_failed_download_leaves_no_model_and_the_next_one_mends_it() {
    for fault in [Fault::CutWeights, Fault::ErrorPage] {
        let hub = Hub::start();
        hub.generate("tiny/folder", fault).fails(1, &["tiny/folder", "model.safetensors"]);
        hub.generate("tiny/folder", Fault::None)
            .env("HF_HUB_OFFLINE", "1")
            .fails(1, &["not in the cache"]);
        assert_eq!(
            hub.generate("tiny/folder", Fault::None).json()["token_ids"],
            local_tokens("llama")
        );
        assert_eq!(
            hub.generate("tiny/folder", Fault::Closed).json()["token_ids"],
            local_tokens("llama")
        );
    }
}

#[test]
fn a_tag_picks_a_gguf() {
    let hub = Hub::start();
    for fault in [Fault::None, Fault::Closed] {
        assert_eq!(
            hub.generate("tiny/gguf:bf16", fault).json()["token_ids"],
            local_tokens("llama/model.gguf")
        );
    }
    hub.generate("tiny/gguf:Q2_K", Fault::None).fails(1, &["Q2_K", "tiny-BF16, tiny-Q8_0"]);
    hub.generate("tiny/absent", Fault::None).fails(1, &["tiny/absent", "not found"]);
    hub.generate("tiny/private", Fault::Closed).fails(1, &["HF_TOKEN"]);
}
