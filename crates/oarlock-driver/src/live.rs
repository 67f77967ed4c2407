//! Shows a running job. Threads do all the writing, so a stuck terminal never blocks the driver.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use oarlock_store::ChunkReader;
use oarlock_types::{JobSpec, Terminal, variables};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::{Console, Error, Labels, Screen};

const TICK: Duration = Duration::from_millis(100);

/// The ranks that `OARLOCK_SHOW_RANKS` names, or `default`. `None` is all of them.
pub fn shown_ranks(default: Option<BTreeSet<u32>>) -> Result<Option<BTreeSet<u32>>, Error> {
    let name = variables::SHOW_RANKS;
    match std::env::var(name).unwrap_or_default().trim() {
        "" => Ok(default),
        "all" => Ok(None),
        "none" => Ok(Some(BTreeSet::new())),
        list => list.split(',').map(|rank| rank.trim().parse()).collect::<Result<_, _>>().map(Some).map_err(
            |_| Error::Refused(format!("{name}={list} is not `all`, `none` or a list of ranks such as 0,3")),
        ),
    }
}

pub(crate) struct Live {
    pub(crate) terminal: Terminal,
    console: Arc<Mutex<Console>>,
    messages: mpsc::Sender<String>,
    speaker: JoinHandle<()>,
    readers: RefCell<Vec<JoinHandle<()>>>,
    abandoned: Cell<bool>,
}

/// A reader that has gone away, as after `| head`, is no reason to stop training.
fn with(console: &Mutex<Console>, act: impl FnOnce(&mut Console) -> io::Result<()>) {
    act(&mut console.lock().unwrap_or_else(PoisonError::into_inner)).ok();
}

impl Live {
    pub(crate) fn start(spec: &JobSpec) -> io::Result<Self> {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let fds = [stdout.as_fd(), stderr.as_fd()];
        let [out, err] = fds.map(|fd| rustix::fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino)));
        let sizes =
            fds.map(|fd| rustix::termios::tcgetwinsize(fd).ok().map(|size| (size.ws_row, size.ws_col)));
        // Where nobody looks, as with /dev/null, the log may as well keep the streams apart.
        let discarded = rustix::fs::stat("/dev/null").ok().map(|stat| (stat.st_dev, stat.st_ino)) == out;
        let terminal = Terminal { sizes, merged: out == err && !discarded };

        let one = |ranks: &Option<BTreeSet<u32>>| ranks.as_ref().is_some_and(|ranks| ranks.len() <= 1);
        let alone = one(&spec.output.ranks)
            || (spec.policy.max_nodes == 1 && (spec.ranks_per_node == 1 || one(&spec.output.local_ranks)));
        let labels = match (alone, &spec.program) {
            (true, _) => Labels::Alone,
            (false, oarlock_types::Program::Task) => Labels::Always,
            // Programs that read torchrun's output get the same bytes from us.
            (false, _) => Labels::OnTerminal,
        };
        let screens = fds
            .iter()
            .take(if terminal.merged { 1 } else { 2 })
            .map(Screen::new)
            .collect::<io::Result<_>>()?;
        let console = Arc::new(Mutex::new(Console::new(screens, labels)));

        let (messages, queue) = mpsc::channel::<String>();
        let shared = console.clone();
        let speaker = spawn_blocking(move || {
            loop {
                match queue.recv_timeout(TICK) {
                    Ok(message) => with(&shared, |console| console.say(&message)),
                    Err(RecvTimeoutError::Timeout) => with(&shared, Console::show_unfinished),
                    Err(RecvTimeoutError::Disconnected) => return with(&shared, Console::finish),
                }
            }
        });
        Ok(Self {
            terminal,
            console,
            messages,
            speaker,
            readers: RefCell::default(),
            abandoned: Cell::new(false),
        })
    }

    pub(crate) fn say(&self, message: impl Into<String>) {
        self.messages.send(message.into()).ok();
    }

    /// Shows what one agent sends, until it exits.
    pub(crate) fn show(&self, output: PipeReader) {
        let console = self.console.clone();
        self.readers.borrow_mut().push(spawn_blocking(move || {
            let mut chunks = ChunkReader::new(output);
            while let Ok(Some(chunk)) = chunks.read() {
                with(&console, |console| {
                    console.push(&chunk)?;
                    if chunks.has_more() { Ok(()) } else { console.flush() }
                });
            }
        }));
    }

    pub(crate) fn abandon(&self) {
        self.abandoned.set(true);
    }

    pub(crate) async fn finish(self) {
        if !self.abandoned.get() {
            for reader in self.readers.into_inner() {
                reader.await.ok();
            }
            drop(self.messages);
            self.speaker.await.ok();
        }
    }
}
