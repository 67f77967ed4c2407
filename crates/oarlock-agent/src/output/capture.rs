//! Reads one rank's standard output and error.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Instant;

use oarlock_types::{ChunkKind, NodeSpec, Source, Stream};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};
use tokio::io::unix::AsyncFd;
use tokio::task::AbortHandle;

use super::Output;
use super::redraws::Redraws;

/// How much of the end of a rank's output is kept, to explain its death.
const TAIL: usize = 64 << 10;
const READ_SIZE: usize = 64 << 10;
/// More than any pipe holds. A child that writes without end cannot keep us reading past it.
const MOST_AT_ONCE: usize = 2 << 20;
/// Room on the terminal's lines for the rank's label.
const LABEL_WIDTH: u16 = 12;

pub(crate) struct Capture {
    readers: Vec<(Rc<Reader>, AbortHandle)>,
}

impl Capture {
    /// Returns the descriptors for the rank's standard output and error too.
    pub(crate) fn open(
        output: &Rc<Output>,
        source: Source,
        local_rank: u32,
    ) -> io::Result<(Self, [OwnedFd; 2])> {
        let mut readers = Vec::new();
        let routes =
            Stream::BOTH.map(|stream| Route::new(&output.spec, Source { stream, ..source }, local_rank));
        let mut open = |route: Route| {
            let (reader, writer) = Reader::open(output.clone(), route)?;
            readers.push((reader.clone(), tokio::task::spawn_local(reader.pump()).abort_handle()));
            io::Result::Ok(writer)
        };
        let [stdout, stderr] = routes;
        // Only a shared pipe keeps the order between the two streams exact.
        let merge = output.spec.job.output.terminal.merged && stdout.file.is_none() && stderr.file.is_none();
        let stdout = open(stdout)?;
        let stderr = if merge { stdout.try_clone()? } else { open(stderr)? };
        Ok((Self { readers }, [stdout, stderr]))
    }

    /// The end of what the rank wrote to standard error.
    pub(crate) fn tail(&self) -> Vec<u8> {
        self.readers.iter().for_each(|(reader, _)| reader.drain());
        self.readers.last().map(|(reader, _)| reader.state.borrow().tail.clone().into()).unwrap_or_default()
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        for (reader, pump) in &self.readers {
            pump.abort();
            reader.close();
        }
    }
}

/// Where one stream goes, besides the store.
struct Route {
    source: Source,
    shown: bool,
    /// The stream under its local rank, if it is redirected to `--log-dir`.
    file: Option<Source>,
    label: Option<String>,
}

impl Route {
    fn new(spec: &NodeSpec, source: Source, local_rank: u32) -> Self {
        let output = &spec.job.output;
        let teed = output.tee.includes(local_rank, source.stream);
        let redirected = teed || output.redirects.includes(local_rank, source.stream);
        let wanted = output.ranks.as_ref().is_none_or(|ranks| ranks.contains(&source.rank))
            && output.local_ranks.as_ref().is_none_or(|ranks| ranks.contains(&local_rank));
        let label = (teed && wanted).then(|| {
            let template = output.prefix_template.as_deref().unwrap_or("[${role_name}${local_rank}]:");
            let role = spec.job.torch.as_ref().map_or("", |torch| &torch.role);
            let macros = [
                ("local_rank", &*local_rank.to_string()),
                ("rank", &source.rank.to_string()),
                ("hostname", &spec.name),
                ("role_name", role),
            ];
            macros.iter().fold(template.to_owned(), |label, (name, value)| {
                label.replace(&format!("${{{name}}}"), value).replace(&format!("${name}"), value)
            })
        });
        let file = redirected.then_some(Source { rank: local_rank, ..source });
        Self { source, shown: wanted && (teed || !redirected), file, label }
    }
}

#[derive(Default)]
struct State {
    redraws: Redraws,
    to_store: Vec<u8>,
    tail: VecDeque<u8>,
}

struct Reader {
    fd: AsyncFd<OwnedFd>,
    output: Rc<Output>,
    route: Route,
    state: RefCell<State>,
}

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_SIZE]);
}

impl Reader {
    fn open(output: Rc<Output>, route: Route) -> io::Result<(Rc<Self>, OwnedFd)> {
        let size = output.spec.job.output.terminal.sizes[route.source.stream as usize];
        let (ours, theirs) = match size.filter(|_| route.shown && route.file.is_none()) {
            // Progress bars and colours depend on finding a terminal, as they would under torchrun.
            Some(size) => pseudo_terminal(size)?,
            None => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
        };
        rustix::io::ioctl_fionbio(&ours, true)?;
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is held.
        let fd = unsafe { AsyncFd::register(ours) }?;
        let reader = Self { fd, output, route, state: RefCell::default() };
        if let Some(label) = &reader.route.label {
            reader.pass_on(ChunkKind::Label, label.as_bytes());
        }
        Ok((Rc::new(reader), theirs))
    }

    async fn pump(self: Rc<Self>) {
        while let Ok(mut ready) = self.fd.readable().await {
            match ready.try_io(|_| self.read()) {
                Ok(Ok(0) | Err(_)) => return,
                // A rank that writes without pause must not keep the loop from its other work.
                Ok(Ok(_)) => tokio::task::yield_now().await,
                Err(_would_block) => {}
            }
        }
    }

    fn drain(&self) {
        let mut total = 0;
        while let Ok(count @ 1..) = self.read()
            && total < MOST_AT_ONCE
        {
            total += count;
        }
    }

    fn read(&self) -> io::Result<usize> {
        BUFFER.with_borrow_mut(|buffer| {
            let count = rustix::io::read(&self.fd, &mut buffer[..])?;
            let bytes = &buffer[..count];
            let state = &mut *self.state.borrow_mut();
            state.tail.drain(..(state.tail.len() + count).saturating_sub(TAIL));
            state.tail.extend(bytes);
            state.redraws.push(bytes, Instant::now(), &mut state.to_store);
            self.store(&mut state.to_store);
            if count > 0 {
                self.pass_on(ChunkKind::Data, bytes);
            }
            Ok(count)
        })
    }

    fn store(&self, bytes: &mut Vec<u8>) {
        if let Some(store) = self.output.store.get().filter(|_| !bytes.is_empty()) {
            store.push(self.route.source, ChunkKind::Data, bytes);
        }
        bytes.clear();
    }

    fn pass_on(&self, kind: ChunkKind, bytes: &[u8]) {
        if self.route.shown {
            self.output.live.push(self.route.source, kind, bytes);
        }
        if let Some((files, source)) = self.output.files.as_ref().zip(self.route.file) {
            files.push(source, kind, bytes);
        }
    }

    fn close(&self) {
        self.drain();
        let state = &mut *self.state.borrow_mut();
        state.redraws.finish(&mut state.to_store);
        self.store(&mut state.to_store);
        if let Some(store) = self.output.store.get() {
            store.push(self.route.source, ChunkKind::End, &[]);
        }
        self.pass_on(ChunkKind::End, &[]);
    }
}

fn pseudo_terminal((rows, columns): (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&ours)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = rustix::fs::open(pty::ptsname(&ours, Vec::new())?, flags, Mode::empty())?;
    let mut settings = termios::tcgetattr(&theirs)?;
    // Otherwise each newline would arrive as `\r\n`.
    settings.output_modes.remove(OutputModes::OPOST);
    termios::tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    let size =
        Winsize { ws_row: rows, ws_col: columns.saturating_sub(LABEL_WIDTH), ws_xpixel: 0, ws_ypixel: 0 };
    termios::tcsetwinsize(&theirs, size)?;
    Ok((ours, theirs))
}
