//! Reads one rank's standard output and error.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::select_all;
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
const PIPE_SIZE: usize = 256 << 10;
/// Waking for each line would take the CPU from ranks that print at every step. So while output
/// only trickles, it is collected at this interval.
const NAP: Duration = Duration::from_millis(25);
const TRICKLE: usize = 2048;
/// More than any pipe holds. A child that writes without end cannot keep us reading past it.
const MOST_AT_ONCE: usize = 2 << 20;
/// Room on the terminal's lines for the rank's label.
const LABEL_WIDTH: u16 = 12;

pub(crate) struct Capture {
    readers: Rc<[Reader]>,
    pump: AbortHandle,
}

impl Capture {
    /// Returns the descriptors for the rank's standard output and error too.
    pub(crate) fn open(
        output: &Rc<Output>,
        source: Source,
        local_rank: u32,
    ) -> io::Result<(Self, [OwnedFd; 2])> {
        let [stdout, stderr] =
            Stream::BOTH.map(|stream| Route::new(&output.spec, Source { stream, ..source }, local_rank));
        // Only a shared pipe keeps the order between the two streams exact.
        let merge = output.spec.job.output.terminal.merged && stdout.file.is_none() && stderr.file.is_none();
        let (first, stdout) = Reader::open(output.clone(), stdout)?;
        let (readers, stderr) = match merge {
            true => (Rc::from([first]), stdout.try_clone()?),
            false => Reader::open(output.clone(), stderr)
                .map(|(second, stderr)| (Rc::from([first, second]), stderr))?,
        };
        let pump = tokio::task::spawn_local(pump(Rc::clone(&readers))).abort_handle();
        Ok((Self { readers, pump }, [stdout, stderr]))
    }

    /// The end of what the rank wrote to standard error.
    pub(crate) fn tail(&self) -> Vec<u8> {
        self.readers.iter().for_each(|reader| _ = reader.drain());
        self.readers.last().map(|reader| reader.state.borrow().tail.clone().into()).unwrap_or_default()
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.pump.abort();
        self.readers.iter().for_each(Reader::close);
    }
}

async fn pump(readers: Rc<[Reader]>) -> io::Result<()> {
    loop {
        match readers.iter().map(Reader::drain).sum() {
            0 => {
                // Registered only for this wait, since every write to a registered pipe wakes us.
                let open = readers.iter().filter(|reader| !reader.state.borrow().ended);
                // SAFETY: the readers keep the descriptors open for longer than this.
                let register = |reader: &Reader| unsafe { AsyncFd::register(reader.fd.as_raw_fd()) };
                let fds = open.map(register).collect::<Result<Vec<_>, _>>()?;
                if fds.is_empty() {
                    return Ok(());
                }
                select_all(fds.iter().map(|fd| Box::pin(fd.readable()))).await.0.map(drop)?;
            }
            1..TRICKLE => tokio::time::sleep(NAP).await,
            // A rank that writes without pause must not keep the loop from its other work.
            _ => tokio::task::yield_now().await,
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
            let role = spec.job.torch().map_or("", |torch| &torch.role);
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
        let of_task = || Some(output.label.as_ref()?.replace("${rank}", &source.rank.to_string()));
        let label = label.or_else(of_task);
        let file = redirected.then_some(Source { rank: local_rank, ..source });
        Self { source, shown: wanted && (teed || !redirected), file, label }
    }
}

#[derive(Default)]
struct State {
    redraws: Redraws,
    to_store: Vec<u8>,
    tail: VecDeque<u8>,
    ended: bool,
}

struct Reader {
    fd: OwnedFd,
    output: Rc<Output>,
    route: Route,
    state: RefCell<State>,
}

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_SIZE]);
}

impl Reader {
    fn open(output: Rc<Output>, route: Route) -> io::Result<(Self, OwnedFd)> {
        let size = output.spec.job.output.terminal.sizes[route.source.stream as usize];
        let (ours, theirs) = match size.filter(|_| route.shown && route.file.is_none()) {
            // Progress bars and colours depend on finding a terminal, as they would under torchrun.
            Some(size) => {
                pseudo_terminal(size, LABEL_WIDTH.max(route.label.as_ref().map_or(0, String::len) as u16))?
            }
            None => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
        };
        rustix::io::ioctl_fionbio(&ours, true)?;
        // Room for a burst that comes during a nap. A terminal has none to set, and a quota may forbid it.
        rustix::pipe::fcntl_setpipe_size(&ours, PIPE_SIZE).ok();
        let reader = Self { fd: ours, output, route, state: RefCell::default() };
        // A teed stream has its files even if it stays silent.
        if reader.route.file.is_some() {
            reader.pass_on_label();
        }
        Ok((reader, theirs))
    }

    /// Reads what is there, and returns how much that was.
    fn drain(&self) -> usize {
        let mut total = 0;
        while total < MOST_AT_ONCE {
            match self.read() {
                Ok(count @ 1..) => total += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                _ => {
                    self.state.borrow_mut().ended = true;
                    break;
                }
            }
        }
        total
    }

    fn read(&self) -> io::Result<usize> {
        BUFFER.with_borrow_mut(|buffer| {
            let count = rustix::io::read(&self.fd, &mut buffer[..])?;
            let bytes = &buffer[..count];
            let state = &mut *self.state.borrow_mut();
            if count > 0 && state.tail.is_empty() && self.route.file.is_none() {
                self.pass_on_label();
            }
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
        if !bytes.is_empty() {
            self.output.store(self.route.source, ChunkKind::Data, bytes);
        }
        bytes.clear();
    }

    fn pass_on_label(&self) {
        self.route.label.iter().for_each(|label| self.pass_on(ChunkKind::Label, label.as_bytes()));
    }

    fn pass_on(&self, kind: ChunkKind, bytes: &[u8]) {
        if self.route.shown {
            self.output.show(self.route.source, kind, bytes);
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
        let has_spoken = !state.tail.is_empty();
        if has_spoken {
            self.output.store(self.route.source, ChunkKind::End, &[]);
        }
        if has_spoken || self.route.file.is_some() {
            self.pass_on(ChunkKind::End, &[]);
        }
    }
}

fn pseudo_terminal((rows, columns): (u16, u16), label_width: u16) -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&ours)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = rustix::fs::open(pty::ptsname(&ours, Vec::new())?, flags, Mode::empty())?;
    let mut settings = termios::tcgetattr(&theirs)?;
    // Otherwise each newline would arrive as `\r\n`.
    settings.output_modes.remove(OutputModes::OPOST);
    termios::tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    let size =
        Winsize { ws_row: rows, ws_col: columns.saturating_sub(label_width), ws_xpixel: 0, ws_ypixel: 0 };
    termios::tcsetwinsize(&theirs, size)?;
    Ok((ours, theirs))
}
