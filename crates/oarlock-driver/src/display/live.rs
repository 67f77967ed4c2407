//! Shows running jobs. Threads do all the writing, so a stuck terminal never blocks the driver.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io::{self, IsTerminal, PipeReader};
use std::os::fd::AsFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use oarlock_store::{Chunk, ChunkReader};
use oarlock_types::{ChunkHeader, ChunkKind, Source, Stream, Terminal, variables};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::{Console, Labels, Screen};
use crate::Error;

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

/// The bytes of a result that have gone to S3, and all its bytes.
type Upload = Cell<(u64, u64)>;
type Act = Box<dyn FnOnce(&mut Console) -> io::Result<()> + Send>;

pub(crate) struct Live {
    pub(crate) terminal: Cell<Terminal>,
    /// Standard error can show a live table.
    pub(crate) can_redraw: Cell<bool>,
    console: Arc<Mutex<Console>>,
    acts: mpsc::Sender<Act>,
    feeds: Cell<usize>,
    open_feeds: RefCell<Vec<watch::Receiver<u64>>>,
    uploads: RefCell<Vec<Weak<Upload>>>,
}

/// What one agent shows.
pub(crate) struct Feed {
    /// How many of its jobs' output has been written, and how many jobs have had any.
    written: watch::Receiver<u64>,
    jobs: u64,
    upload: Rc<Upload>,
}

impl Feed {
    pub(crate) fn moved(&self, done: u64, total: u64) {
        self.upload.set((done, total));
    }

    pub(crate) fn end_of_job(&mut self) -> Shown {
        self.jobs += 1;
        Shown(self.written.clone(), self.jobs)
    }
}

#[derive(Clone)]
pub(crate) struct Shown(watch::Receiver<u64>, u64);

impl Shown {
    /// Until a job's last output is on the terminal.
    pub(crate) async fn wait(mut self) {
        self.0.wait_for(|written| *written >= self.1).await.ok();
    }
}

/// A reader that has gone away, as after `| head`, is no reason to stop training.
fn with(console: &Mutex<Console>, act: impl FnOnce(&mut Console) -> io::Result<()>) {
    act(&mut console.lock()).ok();
}

fn nowhere() -> io::Result<Console> {
    let file = std::fs::File::options().write(true).open("/dev/null")?;
    Ok(Console::new(vec![Screen::new(&file.as_fd())?], Labels::Alone))
}

impl Live {
    pub(crate) fn start(labels: Labels, silent: bool) -> io::Result<Self> {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let fds = [stdout.as_fd(), stderr.as_fd()];
        let [out, err] = fds.map(|fd| rustix::fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino)));
        let sizes =
            fds.map(|fd| rustix::termios::tcgetwinsize(fd).ok().map(|size| (size.ws_row, size.ws_col)));
        // Where nobody looks, as with /dev/null, the log may as well keep the streams apart.
        let discarded = rustix::fs::stat("/dev/null").ok().map(|stat| (stat.st_dev, stat.st_ino)) == out;
        let terminal =
            if silent { Terminal::default() } else { Terminal { sizes, merged: out == err && !discarded } };
        let screens = fds
            .iter()
            .take(if terminal.merged { 1 } else { 2 })
            .map(Screen::new)
            .collect::<io::Result<_>>()?;
        let console = Arc::new(Mutex::new(if silent { nowhere()? } else { Console::new(screens, labels) }));

        let (acts, queue) = mpsc::channel::<Act>();
        let shared = console.clone();
        std::thread::spawn(move || {
            let mut tick = Instant::now() + TICK;
            loop {
                match queue.recv_timeout(tick.saturating_duration_since(Instant::now())) {
                    Ok(act) => with(&shared, act),
                    Err(RecvTimeoutError::Timeout) => {
                        with(&shared, Console::show_unfinished);
                        tick = Instant::now() + TICK;
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        });
        let can_redraw =
            !silent && stderr.is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        let (feeds, open_feeds, uploads) = Default::default();
        Ok(Self {
            terminal: terminal.into(),
            can_redraw: can_redraw.into(),
            console,
            acts,
            feeds,
            open_feeds,
            uploads,
        })
    }

    fn act(&self, act: impl FnOnce(&mut Console) -> io::Result<()> + Send + 'static) {
        self.acts.send(Box::new(act)).ok();
    }

    pub(crate) fn say(&self, message: impl Into<String>) {
        let message = message.into();
        self.act(move |console| console.say(&message));
    }

    pub(crate) fn print(&self, text: String) {
        self.act(move |console| console.print(&text));
    }

    pub(crate) fn footer(&self, lines: Vec<String>) {
        if self.can_redraw.get() {
            self.act(move |console| console.footer(&lines));
        }
    }

    /// Waits until all that was said is on the terminal, and the footer is not.
    pub(crate) async fn settle(&self) {
        let (done, settled) = oneshot::channel::<()>();
        self.footer(Vec::new());
        self.act(move |_| done.send(()).or(Ok(())));
        settled.await.ok();
    }

    /// For `relay`.
    pub(crate) fn new_channel(&self) -> usize {
        self.feeds.replace(self.feeds.get() + 1)
    }

    /// Shows text that another machine has laid out already, and waits until it is on the terminal.
    pub(crate) async fn relay(&self, channel: usize, stream: Stream, kind: ChunkKind, bytes: Vec<u8>) {
        let header = ChunkHeader {
            micros: 0,
            source: Source { stream, ..Source::FIRST },
            kind,
            len: bytes.len() as u32,
        };
        self.relay_all(vec![(channel, Chunk { header, bytes })]).await;
    }

    /// Each with its channel.
    pub(crate) async fn relay_all(&self, chunks: Vec<(usize, Chunk)>) {
        let (done, written) = oneshot::channel::<()>();
        self.act(move |console| {
            chunks.iter().try_for_each(|(channel, chunk)| console.push(*channel, chunk))?;
            console.flush().map(|()| drop(done))
        });
        written.await.ok();
    }

    /// Shows what one agent sends, until it exits.
    pub(crate) fn show(&self, output: PipeReader) -> Feed {
        let (console, channel) = (self.console.clone(), self.new_channel());
        let (count, written) = watch::channel(0);
        std::thread::spawn(move || {
            let mut chunks = ChunkReader::new(output);
            while let Ok(Some(chunk)) = chunks.read() {
                with(&console, |console| {
                    console.push(channel, &chunk)?;
                    if chunks.has_more() { Ok(()) } else { console.flush() }
                });
                if chunk.header.kind == ChunkKind::Done {
                    count.send_modify(|count| *count += 1);
                }
            }
        });
        let upload = Rc::default();
        self.uploads.borrow_mut().retain(|upload| upload.strong_count() > 0);
        self.uploads.borrow_mut().push(Rc::downgrade(&upload));
        self.open_feeds.borrow_mut().retain(|feed| feed.has_changed().is_ok());
        self.open_feeds.borrow_mut().push(written.clone());
        Feed { written, jobs: 0, upload }
    }

    /// The bytes that have moved, and all bytes, of the results that agents are sending to S3.
    pub(crate) fn uploads(&self) -> (u64, u64) {
        let uploads = self.uploads.borrow();
        let open = uploads
            .iter()
            .filter_map(|upload| Some(upload.upgrade()?.get()))
            .filter(|(done, total)| done < total);
        open.fold((0, 0), |sum, each| (sum.0 + each.0, sum.1 + each.1))
    }

    /// The submitter is gone, and its terminal or pipe is no longer ours to write to or to hold open.
    pub(crate) fn fall_silent(&self) {
        self.footer(Vec::new());
        self.can_redraw.set(false);
        self.terminal.take();
        self.act(|console| {
            nowhere().map(|nowhere| *console = nowhere).and_then(|()| oarlock_os::fall_silent())
        });
    }

    /// The agents have exited.
    pub(crate) async fn finish(&self) {
        for feed in self.open_feeds.take() {
            Shown(feed, u64::MAX).wait().await;
        }
        self.act(Console::finish);
        self.settle().await;
    }
}
