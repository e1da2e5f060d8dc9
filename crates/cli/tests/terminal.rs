//! `blockdraft chat`, on a pseudo-terminal.

#![cfg(unix)]

mod common;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use blockdraft_testkit::{copy_of, fixture};
use common::{Expect, blockdraft};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use serde_json::{Value, json};
use tempfile::TempDir;

const SHORT: &str = "chat --model llama --max-tokens 3 --ignore-eos";
/// The editor turns on bracketed paste each time that it starts to read.
const READY: &str = "\x1b[?2004h";
const UP: &str = "\x1b[A";

struct Terminal {
    chat: Child,
    keys: File,
    output: Receiver<Vec<u8>>,
    unread: Vec<u8>,
    folder: TempDir,
}

impl Terminal {
    fn open(command: Command) -> Terminal {
        Terminal::with_history(command, Path::new("off"))
    }

    fn with_history(mut command: Command, history: &Path) -> Terminal {
        command.env("BLOCKDRAFT_HISTORY", history);
        let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        rustix::io::fcntl_setfd(&ours, rustix::io::FdFlags::CLOEXEC).unwrap();
        pty::grantpt(&ours).and_then(|()| pty::unlockpt(&ours)).unwrap();
        let name = pty::ptsname(&ours, Vec::new()).unwrap().into_string().unwrap();
        let theirs = || File::options().read(true).write(true).open(&name).unwrap();
        command
            .stdin(theirs())
            .stdout(theirs())
            .stderr(theirs())
            .env("TERM", "xterm")
            .env_remove("NO_COLOR");
        tcsetwinsize(&ours, Winsize { ws_row: 50, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
        // SAFETY: the closure makes two system calls, and neither allocates. With them Ctrl-C is a signal.
        unsafe {
            command.pre_exec(|| {
                rustix::process::setsid()?;
                Ok(rustix::process::ioctl_tiocsctty(std::os::fd::BorrowedFd::borrow_raw(0))?)
            });
        }
        let (chat, keys, (sender, output)) =
            (command.spawn().unwrap(), File::from(ours), mpsc::channel());
        let (mut screen, mut bytes) = (keys.try_clone().unwrap(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(len @ 1..) = screen.read(&mut bytes) {
                let _ = sender.send(bytes[..len].to_vec());
            }
        });
        let mut terminal =
            Terminal { chat, keys, output, unread: Vec::new(), folder: TempDir::new().unwrap() };
        terminal.until(READY);
        terminal
    }

    /// What is shown before `text` next is.
    #[track_caller]
    fn until(&mut self, text: &str) -> String {
        loop {
            if let Some(at) = self.unread.windows(text.len()).position(|own| own == text.as_bytes())
            {
                let shown = Vec::from_iter(self.unread.drain(..at + text.len()));
                return String::from_utf8_lossy(&shown[..at]).into_owned();
            }
            let more = self.output.recv_timeout(Duration::from_secs(120));
            self.unread.extend(more.unwrap_or_else(|_| {
                panic!("no {text:?} in {}", String::from_utf8_lossy(&self.unread))
            }));
        }
    }

    fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    /// Types a line, and returns what is shown until the next is asked for.
    #[track_caller]
    fn enter(&mut self, keys: &str) -> String {
        self.press(&format!("{keys}\r"));
        self.until(READY)
    }

    fn saved(&mut self) -> Value {
        let file = self.folder.path().join("chat.json");
        self.enter(&format!("/save! {}", file.display()));
        serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
    }

    /// What the user has said so far.
    fn said(&mut self) -> Vec<Value> {
        self.saved()["messages"]
            .as_array()
            .unwrap()
            .iter()
            .step_by(2)
            .map(|own| own["content"].clone())
            .collect()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.chat.kill().and_then(|()| self.chat.wait());
    }
}

#[test]
fn a_line_can_be_edited_and_a_pasted_block_is_one_message() {
    let mut terminal = Terminal::open(blockdraft(SHORT));
    terminal.enter("world\x01hello \x05!?\x7f");
    terminal.enter("\x1b[200~one\r\n/exit\rthree\x1b[201~");
    terminal.enter("first\nsecond\x1b\rthird");
    terminal.press("never mind\x03");
    terminal.until(READY);
    assert!(terminal.enter("/he\t").contains("/system TEXT"));
    assert!(terminal.enter("/claer").contains("did you mean /clear?"));
    assert_eq!(terminal.said(), ["hello world!", "one\n/exit\nthree", "first\nsecond\nthird"]);
    terminal.press("\x04");
    assert!(terminal.chat.wait().unwrap().success());
}

#[test]
fn the_history_outlasts_the_program_and_leaves_out_what_starts_with_a_space() {
    let folder = TempDir::new().unwrap();
    let open = || Terminal::with_history(blockdraft(SHORT), &folder.path().join("new/history"));
    let mut terminal = open();
    ["one\ntwo", " secret"].iter().for_each(|line| drop(terminal.enter(line)));
    let mut terminal = open();
    terminal.enter(UP);
    assert_eq!(terminal.said(), ["one\ntwo"]);
}

#[test]
fn ctrl_c_stops_only_the_reply_and_keeps_what_it_had() {
    let mut terminal =
        Terminal::open(blockdraft("chat --model llama --ignore-eos --context 1m --temperature 1"));
    for turn in 1..=2 {
        terminal.press("go on\r");
        terminal.until("\x1b[?2004l");
        terminal.until("e");
        terminal.press("\x03");
        assert!(terminal.until(READY).contains("tokens/s"));
        assert_ne!(terminal.saved()["messages"][2 * turn - 1]["content"].as_str().unwrap(), "");
    }
}

#[test]
fn reasoning_is_dimmed_and_no_control_character_of_the_models_is_obeyed() {
    let model = copy_of("qwen35");
    fs::copy(fixture("templates/qwen35.jinja"), model.path().join("chat_template.jinja")).unwrap();
    let mut command =
        blockdraft("chat --max-tokens 300 --ignore-eos --temperature 100 --seed 1 --draft none");
    command.with("--model", model.path());
    let mut terminal = Terminal::open(command);
    let shown = terminal.enter("hi");
    let reasoning = terminal.saved()["messages"][1]["reasoning"].as_str().unwrap().to_owned();
    let is_obeyed = |own: char| own.is_control() && !"\r\n\t".contains(own);
    assert!(reasoning.contains(is_obeyed), "{reasoning:?}");
    let reply = &shown[shown.find("\x1b[2m").unwrap()..];
    assert!(!reply.replace("\x1b[2m", "").replace("\x1b[0m", "").contains(is_obeyed), "{reply:?}");
}

#[test]
fn a_saved_chat_with_an_image_goes_on_as_it_would_have() {
    let (line, images) =
        ("chat --model glimmer --max-tokens 4 --ignore-eos --temperature 0", copy_of("glimmer"));
    let mut terminal = Terminal::open(blockdraft(line));
    terminal.enter("/system Be brief.");
    assert!(terminal.enter("/image glimmer/imgae.png").contains("did you mean glimmer/image.png?"));
    terminal.enter(&format!("/image '{}/image.png'", images.path().display()));
    terminal.enter("What is this? é");
    let (saved, file) = (terminal.saved(), terminal.folder.path().join("chat.json"));
    assert_eq!([&saved["version"], &saved["system"]], [&json!(1), &json!("Be brief.")]);
    assert_eq!(saved["messages"][0]["images"][0]["name"], "image.png");
    drop(images);

    let mut again = Terminal::open(blockdraft(line));
    assert!(
        again.enter(&format!("/save {}", file.display())).contains("exists; /save! replaces it")
    );
    again.enter(&format!("/load {}", file.display()));
    assert_eq!(again.saved(), saved);
    let [first, second] =
        [&mut terminal, &mut again].map(|own| (own.enter("And then?"), own.saved()).1);
    assert_eq!(first, second);
    again.enter("/clear");
    assert_eq!(again.saved(), json!({ "version": 1, "system": "Be brief.", "messages": [] }));
}

#[test]
fn an_image_outlasts_a_message_that_fails() {
    let mut terminal =
        Terminal::open(blockdraft("chat --model glimmer --max-tokens 2 --context 600"));
    for (next, images) in [("", 1), ("/image -", 0)] {
        terminal.enter("/image glimmer/image.png");
        assert!(terminal.enter(&"x ".repeat(700)).contains("Its images go with the next"));
        terminal.enter(next);
        terminal.enter("And this?");
        let saved = terminal.saved();
        assert_eq!(saved["messages"][0]["images"].as_array().map_or(0, Vec::len), images);
        terminal.enter("/clear");
    }
}

#[test]
fn a_mistake_ends_nothing_and_loses_nothing() {
    let mut terminal = Terminal::open(blockdraft(&format!("{SHORT} --context 100")));
    terminal.enter("one");
    let newer = terminal.folder.path().join("newer.json");
    fs::write(&newer, r#"{"version": 2}"#).unwrap();
    for (line, cause) in [
        (&*format!("/load {}", newer.display()), "has version 2"),
        ("/load llama/config.json", "not a conversation"),
        ("/load llama/model.gguf", "not UTF-8"),
        ("/save missing/chat.json", "cannot write missing/chat.json"),
        ("/image glimmer/image.png", "takes no images"),
        (&"x ".repeat(200), "context"),
    ] {
        let shown = terminal.enter(line);
        assert!(shown.contains("error: ") && shown.contains(cause), "{line}: {shown}");
    }
    assert_eq!(terminal.said(), ["one"]);
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_says_so() {
    let mut terminal = Terminal::open(blockdraft(&format!("{SHORT} --context 160")));
    let shown = Vec::from_iter((0..12).map(|turn| terminal.enter(&format!("turn {turn}"))));
    let drops = shown.iter().filter(|own| own.contains("is full, so the oldest")).count();
    assert!(
        (1..6).contains(&drops) && shown.iter().all(|own| own.contains("3 tokens")),
        "{shown:?}"
    );
    assert_eq!(terminal.said().len(), 12);
}
