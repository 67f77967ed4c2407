//! How nodes find each other: one hosts the coordinator, and the others connect to it.

mod handshake;
mod horovod;
mod host;
mod network;
mod pulse;
mod succession;
mod torch_store;

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use oarlock_os::{Receiver, Sender, off_loop};
use oarlock_store::{Seat, Store};
use oarlock_types::{Join, NodeSpec, Order, Report, Welcome, duration};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::network::Route;
pub(crate) use self::pulse::Pulse;
use self::succession::Contest;
pub(crate) use self::succession::{Adrift, Found, meeting_name, predecessor};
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
    pub(crate) welcome: Welcome,
    /// The coordinator's.
    pub(crate) seat: Seat,
    pub(crate) reports: Rc<Sender<Report>>,
    pub(crate) orders: Receiver<Order>,
    pub(crate) route: Route,
    pub(crate) host: Option<Hosting>,
}

/// The coordinator, on the node where it lives.
pub(crate) struct Hosting {
    /// Ends once the other nodes have heard the outcome.
    pub(crate) task: JoinHandle<()>,
    /// What the ranks of all nodes returned or raised.
    pub(crate) products: Rc<RefCell<Products>>,
    opening: Option<oneshot::Sender<()>>,
}

impl Hosting {
    /// Other nodes wait until this one has had the first chance to record the run.
    pub(crate) fn open_doors(&mut self) {
        self.opening.take();
    }
}

/// Tries until the deadline, since the coordinator may start late and its name may resolve later.
pub(crate) async fn attend(
    spec: &NodeSpec,
    store: Option<Store>,
    notices: Notices,
) -> Result<Meeting, Error> {
    let rendezvous = &spec.rendezvous;
    let mut ports = (rendezvous.port..=rendezvous.port + rendezvous.spare_ports).cycle();
    let store = store.filter(|_| spec.job.policy.is_contested);
    let (began, mut pause, mut warned) = (Instant::now(), Duration::from_millis(10), false);
    loop {
        let seat = Seat { host: rendezvous.host.clone(), port: ports.next().unwrap_or_default() };
        if let Some((store, name)) = store.clone().map(|store| (store, meeting_name(rendezvous)))
            && let Ok(Some(successor)) = off_loop(move || store.successor(&name)).await
            && let Some(greeted) = succession::reach(spec, &successor, None).await
        {
            return Ok(greeted.join(spec).await);
        }
        let addresses = match rendezvous.coordinates {
            Some(true) => return found(spec, None, store, notices).await,
            _ => network::resolve(&seat.host, seat.port).await,
        };
        if rendezvous.coordinates.is_none()
            && network::is_this_machine(&rendezvous.host, addresses.as_deref().unwrap_or_default())
            && let Some(claim) = network::claim(rendezvous.port)?
        {
            return found(spec, Some(claim), store, notices).await;
        }
        let cause = match greet(spec, &seat, addresses).await {
            Ok(greeted) => return Ok(greeted.join(spec).await),
            Err(Error::Io(cause)) => cause,
            Err(stranger) if rendezvous.spare_ports > 0 => io::Error::other(stranger),
            Err(error) => return Err(error),
        };
        let (waited, address) = (began.elapsed(), seat.to_string());
        if waited >= spec.job.policy.join_timeout {
            return Err(Error::Unreachable { address, waited: spec.job.policy.join_timeout, cause });
        }
        if waited >= CONNECT_PATIENCE && !std::mem::replace(&mut warned, true) {
            notices.warn(format!("waiting for the coordinator at {address}: {cause}"));
        }
        if seat.port == rendezvous.port + rendezvous.spare_ports {
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

/// As the job's first coordinator. `store` is given if its terms may be contested.
async fn found(
    spec: &NodeSpec,
    claim: Option<network::Claim>,
    store: Option<Store>,
    notices: Notices,
) -> Result<Meeting, Error> {
    let expects_anyone = spec.job.torch().is_some() || spec.job.policy.max_nodes > 1;
    let doors = if expects_anyone { network::listen(&spec.rendezvous).await? } else { Default::default() };
    let run = spec.job.call().map_or(&spec.run, |call| &call.run).clone();
    let seat = Seat { host: spec.rendezvous.host.clone(), port: doors.1 };
    let contest = store.map(|store| Contest { run: store.run(run.clone()), seat, term: 0, rival: None });
    coordinate(
        spec,
        doors,
        Welcome { run, founder: oarlock_os::this_process().clone() },
        claim,
        contest,
        notices,
    )
    .await
}

async fn coordinate(
    spec: &NodeSpec,
    (listeners, port, master_addr): network::Doors,
    welcome: Welcome,
    claim: Option<network::Claim>,
    contest: Option<Contest>,
    notices: Notices,
) -> Result<Meeting, Error> {
    let (products, (opening, opened)) = (Rc::<RefCell<Products>>::default(), oneshot::channel());
    // The host's own node speaks to the coordinator just as the others do.
    let (ours, theirs) = tokio::io::duplex(64 << 10);
    let host = host::Host::new(spec.clone(), welcome, port, notices, products.clone());
    let task = tokio::task::spawn_local(async move {
        host.run(listeners, opened, theirs, contest).await;
        drop(claim);
    });
    let seat = Seat { host: spec.rendezvous.host.clone(), port };
    let mut meeting = Greeted::new(ours, seat, None).await?.join(spec).await;
    (meeting.route.master_addr, meeting.host) =
        (master_addr, Some(Hosting { task, products, opening: Some(opening) }));
    Ok(meeting)
}

async fn greet(
    spec: &NodeSpec,
    seat: &Seat,
    addresses: io::Result<Vec<SocketAddr>>,
) -> Result<Greeted, Error> {
    let mut last = io::Error::other("the name has no address");
    for address in addresses? {
        let greeting = async {
            let mut stream = TcpStream::connect(address).await?;
            network::tune(&stream)?;
            handshake::as_guest(&mut stream, &spec.rendezvous.secret, &seat.to_string()).await?;
            let own_ip = stream.local_addr()?.ip();
            Greeted::new(stream, seat.clone(), Some(own_ip)).await
        };
        match timeout(CONNECT_PATIENCE, greeting).await {
            Ok(Err(Error::Io(error))) => last = error,
            Ok(greeted) => return greeted,
            Err(_) => last = io::Error::other("no answer"),
        }
    }
    Err(last.into())
}

/// A coordinator that has said which run it has, and has not been joined yet.
struct Greeted {
    welcome: Welcome,
    seat: Seat,
    own_ip: Option<IpAddr>,
    sender: Sender<Join>,
    receiver: Receiver<Welcome>,
}

impl Greeted {
    async fn new(
        stream: impl AsyncRead + AsyncWrite + 'static,
        seat: Seat,
        own_ip: Option<IpAddr>,
    ) -> Result<Self, Error> {
        let (sender, receiver) = oarlock_os::link::<Join, Welcome>(stream);
        let mut receiver = receiver.bounded();
        let welcome = receiver.next().await.ok_or(io::Error::from(io::ErrorKind::ConnectionReset))?;
        // The id becomes the name of a directory here.
        if !welcome.run.id.chars().all(|c| c.is_ascii_hexdigit()) {
            return Err(Error::NotOarlock(seat.to_string()));
        }
        Ok(Self { welcome, seat, own_ip, sender, receiver })
    }

    async fn join(self, spec: &NodeSpec) -> Meeting {
        let (policy, mut route) =
            (&spec.job.policy, Route::new(self.seat.host.clone(), self.own_ip, spec.rendezvous.public).await);
        let needs_port =
            spec.job.gang.as_ref().is_some_and(|gang| gang.needs_port(spec.node_rank.unwrap_or_default()));
        let endpoint = needs_port.then(|| route.reserve_endpoint()).and_then(Result::ok);
        self.sender.send(&Join {
            endpoint,
            name: spec.name.clone(),
            ranks: spec.job.ranks_per_node,
            node_rank: spec.node_rank,
            min_nodes: policy.min_nodes,
            max_nodes: policy.max_nodes,
        });
        let (reports, orders) = (Rc::new(self.sender.cast()), self.receiver.cast());
        Meeting { welcome: self.welcome, seat: self.seat, reports, orders, route, host: None }
    }
}
