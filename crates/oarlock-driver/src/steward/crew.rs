//! The process that runs a stint's nodes, or one of them, and that a steward instructs.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;

use oarlock_os::off_loop;
use tokio::sync::watch;

use crate::cluster::Posting;
use crate::cluster::posting::Word;

pub(super) struct Crew {
    pub(super) pid: i32,
    lines: mpsc::Sender<String>,
    /// Closes when it has exited.
    running: watch::Receiver<()>,
}

impl Crew {
    pub(super) fn start(
        words: &[OsString],
        posting: &Posting,
        variables: Option<(&str, &str)>,
    ) -> io::Result<Self> {
        let (program, args) = words.split_first().ok_or(io::Error::other("--each-node names no command"))?;
        let mut child = (Command::new(program).args(args).envs(variables).stdin(Stdio::piped()).spawn())
            .map_err(|error| io::Error::other(format!("{}: {error}", program.display())))?;
        let ((lines, queue), (exited, running)) = (mpsc::channel::<String>(), watch::channel(()));
        let (pid, input) = (child.id() as i32, child.stdin.take());
        std::thread::spawn(move || {
            input.map(|mut input| queue.iter().try_for_each(|line| writeln!(input, "{line}")))
        });
        tokio::task::spawn_local(off_loop(move || drop((child.wait(), exited))));
        lines.send(serde_json::to_string(posting)?).ok();
        Ok(Self { pid, lines, running })
    }

    pub(super) fn tell(&self, word: Word) {
        self.lines.send(serde_json::json!(word).to_string()).ok();
    }

    pub(super) async fn ended(&self) {
        self.running.clone().changed().await.ok();
    }
}
