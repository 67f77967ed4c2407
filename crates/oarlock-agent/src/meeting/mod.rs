//! How nodes find each other: one hosts the coordinator, and the others connect to it.

mod handshake;
mod horovod;
mod host;
mod network;
mod torch_store;

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use oarlock_os::{Receiver, Sender};
use oarlock_types::{Join, NodeSpec, Order, Report, RunId, duration};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::network::Route;
use crate::Notices;
use crate::products::Products;

const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("port {0} is in use; name another, or on one node name none to get a free one")]
    PortInUse(u16),
    #[error("could not reach the coordinator at {address} within {}: {cause}", duration::brief(*.waited))]
    Unreachable { address: String, waited: Duration, cause: io::Error },
    #[error("{0} is in use by something other than Oarlock; every node must run `oarlock launch`")]
    NotOarlock(String),
    #[error("{0} is in use by another job: its --rdzv-id, OARLOCK_SECRET or Oarlock version differs")]
    OtherJob(String),
    #[error("{0}")]
    Refused(String),
}

pub(crate) struct Meeting {
    pub(crate) run: RunId,
    pub(crate) port: u16,
    pub(crate) reports: Sender<Report>,
    pub(crate) orders: Receiver<Order>,
    pub(crate) route: Route,
    /// Where the coordinator lives here: ends once the other nodes have heard the outcome.
    pub(crate) host: Option<JoinHandle<()>>,
    /// There too: what the ranks of all nodes returned or raised.
    pub(crate) products: Rc<RefCell<Products>>,
}

/// Tries until the deadline, since the coordinator may start late and its name may resolve later.
pub(crate) async fn attend(spec: &NodeSpec, notices: Notices) -> Result<Meeting, Error> {
    let rendezvous = &spec.rendezvous;
    let address = format!("{}:{}", rendezvous.host, rendezvous.port);
    let (began, mut pause, mut warned) = (Instant::now(), Duration::from_millis(10), false);
    loop {
        let addresses = match rendezvous.coordinates {
            Some(true) => return coordinate(spec, None, notices).await,
            _ => network::resolve(&rendezvous.host, rendezvous.port).await,
        };
        if rendezvous.coordinates.is_none()
            && network::is_this_machine(&rendezvous.host, addresses.as_deref().unwrap_or_default())
            && let Some(claim) = network::claim(rendezvous.port)?
        {
            return coordinate(spec, Some(claim), notices).await;
        }
        let cause = match connect(spec, addresses, &address).await {
            Err(Error::Io(cause)) => cause,
            settled => return settled,
        };
        let waited = began.elapsed();
        if waited >= spec.job.policy.join_timeout {
            return Err(Error::Unreachable { address, waited: spec.job.policy.join_timeout, cause });
        }
        if waited >= CONNECT_PATIENCE && !std::mem::replace(&mut warned, true) {
            notices.warn(format!("waiting for the coordinator at {address}: {cause}"));
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn coordinate(
    spec: &NodeSpec,
    claim: Option<network::Claim>,
    notices: Notices,
) -> Result<Meeting, Error> {
    let expects_anyone = spec.job.torch.is_some() || spec.job.policy.max_nodes > 1;
    let (listeners, port, master_addr) =
        if expects_anyone { network::listen(&spec.rendezvous).await? } else { Default::default() };
    let products = Rc::<RefCell<Products>>::default();
    // The host's own node speaks to the coordinator just as the others do.
    let (ours, theirs) = tokio::io::duplex(64 << 10);
    let hosting = host::run(spec, listeners, port, theirs, notices, products.clone());
    let host = tokio::task::spawn_local(async move {
        hosting.await;
        drop(claim);
    });
    let route = Route::new(master_addr, None, spec.rendezvous.public).await;
    Ok(Meeting { host: Some(host), port, products, ..introduce(spec, ours, route).await? })
}

async fn connect(
    spec: &NodeSpec,
    addresses: io::Result<Vec<SocketAddr>>,
    name: &str,
) -> Result<Meeting, Error> {
    let mut last = io::Error::other("the name has no address");
    for address in addresses? {
        let greeting = async {
            let mut stream = TcpStream::connect(address).await?;
            network::tune(&stream)?;
            handshake::as_guest(&mut stream, &spec.rendezvous.secret, name).await?;
            Ok(stream)
        };
        match timeout(CONNECT_PATIENCE, greeting).await {
            Ok(Ok(stream)) => {
                let own_ip = Some(stream.local_addr()?.ip());
                let route = Route::new(spec.rendezvous.host.clone(), own_ip, spec.rendezvous.public).await;
                return introduce(spec, stream, route).await;
            }
            Ok(Err(Error::Io(error))) => last = error,
            Ok(Err(error)) => return Err(error),
            Err(_) => last = io::Error::other("no answer"),
        }
    }
    Err(last.into())
}

async fn introduce(
    spec: &NodeSpec,
    stream: impl AsyncRead + AsyncWrite + 'static,
    route: Route,
) -> Result<Meeting, Error> {
    let (sender, receiver) = oarlock_os::link::<Join, RunId>(stream);
    let mut receiver = receiver.bounded();
    let run = receiver.next().await.ok_or(io::Error::from(io::ErrorKind::ConnectionReset))?;
    // The id becomes the name of a directory here.
    if !run.id.chars().all(|c| c.is_ascii_hexdigit()) {
        return Err(Error::NotOarlock(route.master_addr));
    }
    let policy = &spec.job.policy;
    sender.send(&Join {
        name: spec.name.clone(),
        ranks: spec.job.ranks_per_node,
        node_rank: spec.node_rank,
        min_nodes: policy.min_nodes,
        max_nodes: policy.max_nodes,
    });
    Ok(Meeting {
        run,
        port: spec.rendezvous.port,
        reports: sender.cast(),
        orders: receiver.cast(),
        route,
        host: None,
        products: Rc::default(),
    })
}
