//! `blockdraft bench`, on the fixture models and against a stand-in server on the loopback interface.

mod common;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use common::{Expect, blockdraft};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A folder with two workloads of two prompts each.
fn prompts() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("<i>.txt"), "the cat\r\nthe the the\r\n").unwrap();
    fs::write(folder.path().join("b.jsonl"), "{\"prompt\": \"one\"}\n\"two\"\n").unwrap();
    fs::write(folder.path().join("README.md"), "not prompts").unwrap();
    folder
}

/// Answers a completion with `status` and `body`, and passes on each request's head and JSON.
fn serve(status: u16, body: &'static str) -> (String, mpsc::Receiver<(String, Value)>) {
    let (listener, (sender, receiver)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let (mut stream, mut head) = (BufReader::new(stream.unwrap()), String::new());
            while stream.read_line(&mut head).unwrap() > 2 {}
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
            let mut sent = vec![0; length.map_or(0, |length| length.parse().unwrap())];
            stream.read_exact(&mut sent).unwrap();
            let (status, body) = match head.starts_with("GET /v1/models") {
                true => (200, r#"{"data": [{"id": "theirs"}]}"#),
                false => (status, body),
            };
            let _ = sender.send((head, serde_json::from_slice(&sent).unwrap_or_default()));
            let _ =
                write!(stream.get_mut(), "HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n{body}");
        }
    });
    (address, receiver)
}

#[test]
fn every_contender_is_reported_in_every_scenario() {
    let folder = prompts();
    let line = "bench --model qwen35 --draft drafters/dflash2+lookup --draft qwen35 --width auto,4 \
                --max-tokens 12 --ignore-eos --depth 0,50 --concurrency 1,3";
    let report = blockdraft(line).with("--prompts", folder.path()).json();
    let contenders = report["contenders"].as_array().unwrap();
    let names = Vec::from_iter(contenders.iter().map(|own| own["name"].as_str().unwrap()));
    let fused = "drafters/dflash2+lookup";
    assert_eq!(names, ["plain", "mtp", fused, &format!("{fused} 4"), "qwen35", "qwen35 4"]);
    assert!(contenders[1..].iter().all(|own| own["memory_bytes"].as_u64() > Some(0)));
    assert_eq!((&report["version"], &report["same_tokens"]), (&json!(1), &json!(true)));

    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len(), 6 * 2 * 2 * 2);
    for figures in results {
        assert_eq!(figures["tokens"], if figures["concurrency"] == 1 { 22 } else { 33 });
        let accepted = figures["acceptance_by_position"].as_array().unwrap();
        let tau = 1.0 + accepted.iter().filter_map(Value::as_f64).sum::<f64>();
        assert!((figures["tau"].as_f64().unwrap() - tau).abs() < 1e-9, "{figures}");
        for field in
            ["/against_plain/median", "/against_mtp/value", "/verify_ms", "/first_token_ms"]
        {
            assert!(
                figures.pointer(field).and_then(Value::as_f64) > Some(0.0),
                "{field} in {figures}"
            );
        }
    }
    assert_eq!((&results[0]["tau"], &results[5]["mean_width"]), (&json!(1.0), &json!(4.0)));
}

#[test]
fn the_page_stands_alone_and_escapes_its_text() {
    let folder = prompts();
    let page = folder.path().join("report.html");
    let (table, _) = blockdraft("bench --model llama --draft llama --width 8 --max-tokens 20")
        .with("--prompts", folder.path())
        .with("--html", &page)
        .succeeds();
    assert!(table.contains("× plain") && table.contains("Fastest here"), "{table}");
    let page = fs::read_to_string(page).unwrap();
    assert!(page.contains("<h2>&lt;i&gt;</h2>") && page.contains("<polyline"), "{page}");
    assert!(page.matches("<span class=\"neural\">").count() > 1);
    assert!(["<i>", "<script", "src=", "href="].iter().all(|mark| !page.contains(mark)));
}

#[cfg(unix)]
#[test]
fn a_report_leads_with_a_command_that_a_shell_reads_rightly() {
    let folder = prompts();
    let [model, page] = ["it's $my model.gguf", "report.html"].map(|name| folder.path().join(name));
    fs::copy(blockdraft_testkit::fixture("llama/model.gguf"), &model).unwrap();
    let bench = |flags: &str| {
        let mut command =
            blockdraft(&format!("bench --kv q8_0 --max-tokens 20 --ignore-eos {flags}"));
        command
            .with("--model", &model)
            .with("--draft", &model)
            .with("--prompts", folder.path().join("b.jsonl"));
        command
    };
    let words_of = |line: &str| {
        let printed = std::process::Command::new("sh")
            .arg("-c")
            .arg(format!("printf '%s|' {line}"))
            .succeeds()
            .0;
        printed.replace(model.to_str().unwrap(), "MODEL")
    };
    let (text, _) = bench("--every 2").with("--html", &page).succeeds();
    assert!(text.starts_with("Fastest here"), "{text}");
    assert!(
        words_of(text.lines().nth(2).unwrap())
            .starts_with("blockdraft|serve|--model|MODEL|--kv|q8_0|--draft|")
    );
    assert_eq!(
        words_of(bench("").json()["contenders"][1]["flags"].as_str().unwrap()),
        "--draft|MODEL|"
    );

    let page = fs::read_to_string(page).unwrap();
    assert!(
        page.find("blockdraft serve") < page.find("<table>") && page.contains("<dt>τ</dt>"),
        "{page}"
    );
    assert!(page.contains("━━</span>") && !page.contains("whisker"), "{page}");
    assert!(
        !text.contains("1.00 (") && bench("").succeeds().0.contains("1.00 (1.00-1.00)"),
        "{text}"
    );
}

#[test]
fn a_peer_gets_the_same_prompts_and_is_timed() {
    let (address, requests) = serve(
        200,
        ": hello\r\n\r\ndata: {\"choices\": [{\"delta\": {\"role\": \"assistant\"}}]}\r\n\r\n\
         data: {\"choices\": [{\"delta\": {\"content\": \"a\"}}]}\n\n\
         data: {\"choices\": [{\"delta\": {\"content\": \"b c\"}}]}\n\n\
         data: {\"choices\": [], \"usage\": {\"completion_tokens\": 7}, \
                \"timings\": {\"predicted_n\": 7, \"draft_n_accepted\": 4}}\n\ndata: [DONE]\n\n",
    );
    let folder = prompts();
    let report =
        blockdraft(&format!("bench --model llama --max-tokens 7 --peer {address} --peer-key k"))
            .with("--prompts", folder.path().join("b.jsonl"))
            .json();
    let peer = &report["results"][2];
    assert_eq!(
        [&peer["tokens"], &peer["tau"], &peer["differing_replies"]],
        [&json!(12), &json!(3.0), &json!(2)]
    );
    assert_eq!(report["same_tokens"], true);
    let (head, sent) = requests.try_iter().last().unwrap();
    assert!(head.starts_with("POST /v1/chat/completions ") && head.contains("Bearer k"), "{head}");
    assert_eq!(sent["messages"], json!([{ "role": "user", "content": "two" }]));
    assert_eq!((&sent["model"], &sent["max_tokens"]), (&json!("theirs"), &json!(7)));
}

#[test]
fn an_agent_session_reuses_its_cache_and_counts_its_prompts() {
    let (address, requests) = serve(200, "data: {\"choices\": [{\"text\": \"a\"}]}\n\n");
    let line = "bench --model qwen35 --draft lookup --max-tokens 5 --ignore-eos --every 2";
    let report =
        blockdraft(&format!("{line} --workload agent --context 8000 --peer {address}")).json();
    assert_eq!(report["same_tokens"], true);
    let plain = &report["results"][0];
    let figure = |name: &str| plain[name].as_f64().unwrap();
    assert_eq!((&plain["workload"], figure("tokens")), (&json!("agent"), 6.0 * 4.0));
    assert!(figure("session_seconds") > 6.0 * figure("first_token_ms") / 1e3);
    assert!((figure("tokens_per_second") * figure("session_seconds") - 24.0).abs() < 1e-6);
    assert!(figure("cached_share") > 0.6, "{plain}");

    let (_, sent) = requests.try_iter().last().unwrap();
    let messages = sent["messages"].as_array().unwrap();
    assert_eq!((messages.len(), &sent["tools"][0]["function"]["name"]), (12, &json!("read_file")));
    assert_eq!(messages[11]["tool_call_id"], messages[10]["tool_calls"][0]["id"]);
    blockdraft(&format!("{line} --workload agent --context 300")).fails(1, &["of agent", "300"]);
}

#[test]
fn a_failing_peer_is_named_with_its_fault() {
    for (status, body, cause) in [
        (503, "loading", "503 Service Unavailable: loading"),
        (200, "<html>", "did not stream"),
        (200, "data: {\"error\": \"full\"}\n", "full"),
    ] {
        let (address, _requests) = serve(status, body);
        blockdraft(&format!("bench --model llama --peer {address}")).fails(1, &[&address, cause]);
    }
}

#[test]
fn a_table_gives_its_prompts_and_another_kind_of_file_is_named() {
    let folder = TempDir::new().unwrap();
    let [table, results, other] = ["a.csv", "b.csv", "c.yaml"].map(|name| folder.path().join(name));
    fs::write(&table, "\u{feff}id,prompt\r\n1,\"one, two\"\r\n").unwrap();
    fs::write(&results, "run,rate\n1,2.5\n").unwrap();
    fs::write(&other, "- one\n").unwrap();
    let (stdout, stderr) = blockdraft("teach prompts").arg(folder.path()).succeeds();
    assert_eq!(stdout.parse::<Value>().unwrap(), json!([["a", [[["user", "one, two"]]]]]));
    assert!(stderr.contains("skipping") && stderr.contains("b.csv"), "{stderr}");
    let bench = || blockdraft("bench --model llama --max-tokens 5 --ignore-eos");
    assert_eq!(bench().with("--prompts", table).json()["results"][0]["tokens"], 4);
    bench().with("--prompts", results).fails(1, &["b.csv", "no header", "prompt"]);
    bench().with("--prompts", other).fails(1, &["c.yaml", ".yaml files are not read"]);
}

#[test]
fn bad_input_is_refused_before_the_runs() {
    let folder = prompts();
    let [bad, page] = ["bad.jsonl", "old.html"].map(|name| folder.path().join(name));
    fs::write(&bad, "{\"prompt\": \"a\"}\n{\"title\": \"b\"}\n").unwrap();
    fs::write(&page, "kept").unwrap();
    let bench = |flags: &str| blockdraft(&format!("bench --model llama {flags}"));
    bench("").with("--prompts", bad).with("--html", &page).fails(1, &["bad.jsonl", "line 2"]);
    assert_eq!(fs::read_to_string(page).unwrap(), "kept");
    bench("--html missing/page.html").fails(1, &["cannot write missing/page.html"]);
    bench("--context 20").fails(1, &["prompt 1 of chat", "context 20"]);
    bench("--depth 99999999").fails(1, &["depth of 99999999"]);
    bench("--peer ftp://127.0.0.1").fails(2, &["http"]);
    bench("--temperature -1").fails(2, &["temperature"]);
}
