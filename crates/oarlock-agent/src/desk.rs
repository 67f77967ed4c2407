//! The socket on which a job's ranks reach their agent. Its other half is `oarlock._rank.desk`.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net as unix;
use std::rc::Rc;

use oarlock_types::NodeSpec;
use serde::Deserialize;
use tokio::net::{UnixListener, UnixStream};

use crate::rank::Node;

#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Caller {
    pub(crate) attempt: u32,
    pub(crate) rank: u32,
    is_watcher: bool,
}

/// It is abstract, so it needs no writable directory.
pub(crate) fn name(spec: &NodeSpec) -> String {
    format!("oarlock-desk-{}", spec.run.id)
}

pub(crate) fn open(spec: &NodeSpec) -> io::Result<UnixListener> {
    let listener = unix::UnixListener::bind_addr(&unix::SocketAddr::from_abstract_name(name(spec))?)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

pub(crate) async fn serve(node: Rc<Node>, stream: UnixStream) {
    // An abstract socket has no permissions of its own.
    if !stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) {
        return;
    }
    let (replies, requests) = oarlock_os::link::<(), Caller>(stream);
    let mut requests = requests.bounded();
    match requests.next().await {
        Some(caller) if caller.is_watcher => node.watch.listen(caller, replies.cast(), requests.cast()).await,
        Some(caller) => node.keeper.serve(caller, replies.cast(), requests.cast()).await,
        None => {}
    }
}
