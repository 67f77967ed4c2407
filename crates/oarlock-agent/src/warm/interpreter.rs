//! One Python process that waits for requests before it runs the user's program. Its other half is
//! `oarlock._rank.interpreter`.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{ChildStderr, ChildStdout};
use std::rc::Rc;
use std::time::Duration;

use oarlock_os::{Child, Children, Receiver, Sender};
use oarlock_types::{Product, Signal};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::rank::Env;

const WAKE_AFTER: Duration = Duration::from_millis(250);

/// One import to do ahead of time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Step {
    pub(crate) module: String,
    /// The library is known to work after a fork.
    pub(crate) shareable: bool,
    /// The state of the program at that import. Only Python reads it.
    pub(crate) conditions: String,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Prediction {
    pub(super) steps: Vec<Step>,
    pub(super) reason: Option<String>,
    /// Which imports a rank may report for the next attempt. Only Python reads it.
    pub(super) reaches: serde_json::Value,
}

#[derive(Serialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub(super) enum Request<'a> {
    /// `code` is a task's file.
    Predict {
        code: Option<&'a Path>,
    },
    /// `withheld` variables have no value yet, so a library that reads one cannot be preloaded.
    Preload {
        steps: &'a [Step],
        env: &'a Env,
        withheld: &'a [&'a str],
        to_fork: bool,
    },
    Fork,
    Run {
        env: &'a Env,
        args: Option<Vec<Vec<u8>>>,
        reaches: Option<&'a serde_json::Value>,
        brief: Option<&'a str>,
    },
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Message {
    Predicted(Prediction),
    Preloaded {},
    /// The step at this index left the interpreter unfit for use.
    Spoiled {
        step: usize,
        reason: String,
    },
    Forked {
        pid: i32,
    },
    Imported(Step),
    /// The program did not reach an import in the state for which the library was preloaded.
    Stale {
        reason: String,
        /// The rank has left, and can start over without its peers.
        alone: bool,
    },
    Raised(Raised),
    Serving {},
    Produced(Product),
    Returned {
        has_result: bool,
    },
}

#[derive(Debug, Deserialize)]
pub(crate) struct Raised {
    pub(crate) name: String,
    pub(crate) traceback: String,
    /// The type and message of the exception that began the chain.
    pub(crate) first_error: String,
    pub(crate) fatal: bool,
}

pub(crate) struct Interpreter {
    pub(super) child: Child,
    /// Until it runs as a rank, it is killed when dropped and its session is kept from sweeps.
    pub(super) idle: Option<Rc<()>>,
    /// Its standard output and error until it has a rank's.
    pub(super) early_output: (Option<ChildStdout>, Option<ChildStderr>),
    socket: UnixStream,
    requests: Sender<serde_json::Value>,
    messages: Receiver<Message>,
}

impl Interpreter {
    pub(super) fn new(child: Child, socket: UnixStream, session: Rc<()>) -> io::Result<Self> {
        let (requests, messages) = oarlock_os::link(oarlock_os::unix_stream(socket.try_clone()?)?);
        Ok(Self { child, idle: Some(session), early_output: (None, None), socket, requests, messages })
    }

    pub(super) fn send(&self, request: &Request<'_>, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        if !fds.is_empty() {
            oarlock_os::send_fds(&self.socket, fds)?;
        }
        self.requests.send(&serde_json::to_value(request)?);
        Ok(())
    }

    pub(crate) async fn next(&mut self) -> Option<Message> {
        self.messages.next().await
    }

    /// For one that is no rank yet.
    pub(super) async fn reply(&mut self) -> Option<Message> {
        loop {
            match timeout(WAKE_AFTER, self.next()).await {
                Ok(message) => return message,
                Err(_) => self.wake(),
            }
        }
    }

    /// Nobody else would wake a fork server or a standby that was stopped, and a restart would wait for ever.
    pub(super) fn wake(&self) {
        self.child.signal_group(Signal::CONT);
    }

    pub(super) async fn predict(&mut self, code: Option<&Path>) -> Option<Prediction> {
        self.send(&Request::Predict { code }, &[]).ok()?;
        if let Message::Predicted(prediction) = self.reply().await? { Some(prediction) } else { None }
    }

    /// What it wrote before it had a rank's streams. Explains a death in Python's own start-up.
    pub(crate) fn early_errors(&mut self) -> Vec<u8> {
        let mut errors = Vec::new();
        if let Some(pipe) = &mut self.early_output.1
            && rustix::io::ioctl_fionbio(&*pipe, true).is_ok()
        {
            pipe.read_to_end(&mut errors).ok();
        }
        errors
    }

    /// Makes `next` end after what has been sent, though the rank's children hold the socket open.
    pub(crate) fn hang_up(&self) {
        self.socket.shutdown(std::net::Shutdown::Read).ok();
    }

    /// Asks for a copy of this interpreter. The copy is orphaned at once, and so becomes our child.
    pub(super) fn fork(&self, children: Rc<Children>) -> impl Future<Output = io::Result<Self>> + use<> {
        let copy = UnixStream::pair().and_then(|(ours, theirs)| {
            self.send(&Request::Fork, &[theirs.as_fd()])?;
            let mut copy = Self::new(self.child.clone(), ours, Rc::default())?;
            copy.idle = None;
            Ok(copy)
        });
        let session = self.idle.clone();
        async move {
            let mut copy = copy?;
            let Some(Message::Forked { pid }) = copy.reply().await else {
                return Err(io::Error::other("the fork server died"));
            };
            (copy.child, copy.idle) = (children.watch(pid), session);
            Ok(copy)
        }
    }
}

impl Drop for Interpreter {
    fn drop(&mut self) {
        if self.idle.is_some() {
            self.child.kill();
        }
    }
}
