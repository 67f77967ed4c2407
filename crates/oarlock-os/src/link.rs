//! Typed messages over a socket, as lines of JSON.

use std::io::{self, IoSlice};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use futures_util::StreamExt;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::codec::{FramedRead, LinesCodec};

/// From another machine, or to a desk. Other links have no limit, since a job may take thousands of results.
const LONGEST_MESSAGE: usize = 32 << 20;

pub struct Receiver<T> {
    lines: FramedRead<Box<dyn AsyncRead + Unpin>, LinesCodec>,
    message: PhantomData<T>,
}

impl<T: DeserializeOwned> Receiver<T> {
    pub fn new(reader: impl AsyncRead + Unpin + 'static) -> Self {
        Self { lines: FramedRead::new(Box::new(reader), LinesCodec::new()), message: PhantomData }
    }

    /// For a link over the network or one of small messages, before its first message.
    pub fn bounded(mut self) -> Self {
        *self.lines.decoder_mut() = LinesCodec::new_with_max_length(LONGEST_MESSAGE);
        self
    }

    /// `None` once the other end is gone or has stopped making sense. Safe to cancel.
    pub async fn next(&mut self) -> Option<T> {
        serde_json::from_str(&self.lines.next().await?.ok()?).ok()
    }

    /// For a conversation whose later messages have another type.
    pub fn cast<U>(self) -> Receiver<U> {
        Receiver { lines: self.lines, message: PhantomData }
    }
}

enum Queued {
    Line(Vec<u8>),
    Flush(oneshot::Sender<()>),
}

/// Sends without waiting. A broken link shows at its `Receiver`.
pub struct Sender<T> {
    queue: mpsc::UnboundedSender<Queued>,
    message: PhantomData<T>,
}

impl<T: Serialize> Sender<T> {
    pub fn new(mut writer: impl AsyncWrite + Unpin + 'static) -> Self {
        let (queue, mut waiting) = mpsc::unbounded_channel();
        tokio::task::spawn_local(async move {
            while let Some(queued) = waiting.recv().await {
                match queued {
                    Queued::Line(line) => writer.write_all(&line).await?,
                    Queued::Flush(done) => _ = done.send(()),
                }
            }
            io::Result::Ok(())
        });
        Self { queue, message: PhantomData }
    }

    pub fn send(&self, message: &T) {
        if let Ok(mut line) = serde_json::to_vec(message) {
            line.push(b'\n');
            self.queue.send(Queued::Line(line)).ok();
        }
    }

    /// Waits until all that was sent has been written. False if the other end is gone.
    pub async fn flush(&self) -> bool {
        let (done, flushed) = oneshot::channel();
        self.queue.send(Queued::Flush(done)).ok();
        flushed.await.is_ok()
    }

    pub fn cast<U>(self) -> Sender<U> {
        Sender { queue: self.queue, message: PhantomData }
    }
}

pub fn link<Out: Serialize, In: DeserializeOwned>(
    stream: impl AsyncRead + AsyncWrite + 'static,
) -> (Sender<Out>, Receiver<In>) {
    let (reader, writer) = tokio::io::split(stream);
    (Sender::new(writer), Receiver::new(reader))
}

pub fn unix_stream(socket: impl Into<OwnedFd>) -> io::Result<UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(socket.into());
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

/// Sends one byte that carries these descriptors.
pub fn send_fds(socket: impl AsFd, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    rustix::net::sendmsg(
        socket,
        &[IoSlice::new(b" ")],
        &mut control,
        SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
    )?;
    Ok(())
}

/// Hands `fd` to the command's process, and returns the number that it has there.
pub fn inherit(command: &mut Command, fd: impl Into<OwnedFd>) -> RawFd {
    let fd = fd.into();
    let number = fd.as_raw_fd();
    // SAFETY: `fcntl` is async-signal-safe.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(&fd, FdFlags::empty())?)) };
    number
}

/// Takes a descriptor that the parent passed with `inherit`, and keeps it from this process's children.
///
/// # Safety
/// Nothing else in this process may own `fd`.
pub unsafe fn inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: `fcntl` only fails on a descriptor that is not open, and the caller vouches for the rest.
    unsafe {
        if libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) == -1 {
            return Err(io::Error::last_os_error());
        }
        Ok(OwnedFd::from_raw_fd(fd))
    }
}
