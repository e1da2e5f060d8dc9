//! Runs the built program.

#![allow(dead_code, reason = "each test file uses some of these")]

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::Value;

/// The program, with the words of `line` as its arguments, in the fixture folder.
pub(crate) fn blockdraft(line: &str) -> Command {
    started_by(&[env!("CARGO_BIN_EXE_blockdraft")], line)
}

/// The same for another build of it, which these words start.
pub(crate) fn started_by(words: &[impl AsRef<OsStr>], line: &str) -> Command {
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .args(line.split_whitespace())
        .current_dir(blockdraft_testkit::fixture(""));
    // Tests expect the same answers on a machine with a card.
    command.env("CUDA_VISIBLE_DEVICES", "");
    // Nor may they use what the user's own runs have learned.
    command.env("BLOCKDRAFT_PLANNER_DIR", "off");
    command.env_remove("BLOCKDRAFT_MODEL").stdin(Stdio::null());
    command
}

pub(crate) trait Expect {
    /// Stdout and stderr of a run that must succeed.
    fn succeeds(&mut self) -> (String, String);
    fn json(&mut self) -> Value;
    /// Asserts the exit status, an empty stdout, and a message that holds every one of `parts`.
    fn fails(&mut self, status: i32, parts: &[&str]);
    /// Stderr of a server up to when it listens, at which it is stopped.
    fn listens(&mut self) -> String;
    fn with(&mut self, flag: &str, value: impl AsRef<OsStr>) -> &mut Self;
}

impl Expect for Command {
    #[track_caller]
    fn succeeds(&mut self) -> (String, String) {
        let output = self.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{self:?} failed: {stderr}");
        (stdout, stderr)
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.arg("--json").succeeds().0).unwrap()
    }

    #[track_caller]
    fn fails(&mut self, status: i32, parts: &[&str]) {
        let output = self.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            (output.status.code(), output.stdout.len()),
            (Some(status), 0),
            "{self:?}: {stderr}"
        );
        blockdraft_testkit::assert_refused(Err::<(), _>(stderr), parts);
    }

    #[track_caller]
    fn listens(&mut self) -> String {
        let mut server = self.with("--port", "0").stderr(Stdio::piped()).spawn().unwrap();
        let (mut reader, mut stderr) =
            (BufReader::new(server.stderr.take().unwrap()), String::new());
        while !stderr.contains("listening on") && reader.read_line(&mut stderr).unwrap() > 0 {}
        server.kill().and_then(|()| server.wait()).unwrap();
        assert!(stderr.contains("listening on"), "{self:?} failed: {stderr}");
        stderr
    }

    fn with(&mut self, flag: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.arg(flag).arg(value)
    }
}
