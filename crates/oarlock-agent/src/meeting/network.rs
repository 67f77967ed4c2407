//! Names, addresses and ports.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixDatagram};
use std::time::Duration;

use oarlock_types::{Rendezvous, StoreAddress};
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::Error;

/// How long this machine's own names may take to resolve before we do without them.
const OWN_NAME_PATIENCE: Duration = Duration::from_secs(2);
/// A peer whose kernel has not answered for this long is lost.
const SILENCE: Duration = Duration::from_secs(60);

pub(super) async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    Ok(tokio::net::lookup_host((host, port)).await?.collect())
}

async fn resolve_own(host: &str) -> Vec<IpAddr> {
    let found = tokio::time::timeout(OWN_NAME_PATIENCE, resolve(host, 0)).await;
    found.into_iter().flatten().flatten().map(|address| address.ip()).collect()
}

fn is_ours(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

pub(super) fn is_this_machine(host: &str, addresses: &[SocketAddr]) -> bool {
    host == oarlock_os::hostname() || addresses.iter().any(|address| is_ours(address.ip()))
}

pub(super) type Claim = UnixDatagram;

/// Picks one of this machine's agents to listen on `port`. Trying the port itself would not tell a
/// fellow agent from a stranger that holds it.
pub(super) fn claim(port: u16) -> io::Result<Option<Claim>> {
    match UnixDatagram::bind_addr(&unix::SocketAddr::from_abstract_name(format!("oarlock-{port}"))?) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
        claim => claim.map(Some),
    }
}

/// The coordinator's listeners, their port, and a name by which this machine's ranks reach them.
pub(super) type Doors = (Vec<TcpListener>, u16, String);

pub(super) async fn listen(rendezvous: &Rendezvous) -> Result<Doors, Error> {
    let named = resolve_own(&rendezvous.host).await;
    let usable = !named.is_empty() && (rendezvous.public || named.iter().all(IpAddr::is_loopback));
    let mut ips: Vec<IpAddr> = match rendezvous.public {
        true => vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
        false => named
            .into_iter()
            .filter(IpAddr::is_loopback)
            .chain([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
            .collect(),
    };
    ips.sort();
    ips.dedup();
    // Leaves IPv6 out where the machine has none.
    ips.retain(|ip| ip.is_ipv4() || is_ours(*ip));
    let mut wanted = rendezvous.port;
    loop {
        let mut port = wanted;
        let listeners = ips.iter().map(|ip| {
            let listener = bind(*ip, port)?;
            port = listener.local_addr()?.port();
            io::Result::Ok(listener)
        });
        match listeners.collect() {
            Ok(listeners) => {
                return Ok((
                    listeners,
                    port,
                    if usable { rendezvous.host.clone() } else { "localhost".into() },
                ));
            }
            // The port that was free on one address is taken on another.
            Err(error) if error.kind() == ErrorKind::AddrInUse && port != wanted => {}
            Err(error)
                if error.kind() == ErrorKind::AddrInUse
                    && wanted < rendezvous.port + rendezvous.spare_ports =>
            {
                wanted += 1
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(Error::PortInUse(port)),
            Err(error) => {
                return Err(io::Error::other(format!("cannot listen on port {port}: {error}")).into());
            }
        }
    }
}

fn bind(ip: IpAddr, port: u16) -> io::Result<TcpListener> {
    let socket = if ip.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if ip.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(SocketAddr::new(ip, port))?;
    socket.listen(u16::MAX.into())
}

pub(super) fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, SILENCE / 4)?;
    sockopt::set_tcp_keepintvl(stream, SILENCE / 12)?;
    Ok(sockopt::set_tcp_user_timeout(stream, SILENCE.as_millis() as u32)?)
}

/// How this node's ranks reach their peers.
pub(crate) struct Route {
    pub(crate) master_addr: String,
    /// Our end of the connection to the coordinator.
    pub(crate) own_ip: Option<IpAddr>,
    /// Gloo offers its peers the address of this machine's name, which must then lead here from outside.
    name_works: bool,
    /// Bound and not listening, so that a rank can listen there and nobody else is given the port.
    reserved: Option<TcpSocket>,
}

impl Route {
    pub(super) async fn new(master_addr: String, own_ip: Option<IpAddr>, public: bool) -> Self {
        let leads_here =
            |ips: Vec<IpAddr>| ips.into_iter().find(|ip| is_ours(*ip)).is_some_and(|ip| !ip.is_loopback());
        let name_works = !public || leads_here(resolve_own(&oarlock_os::hostname()).await);
        Self { master_addr, own_ip, name_works, reserved: None }
    }

    pub(super) fn reserve_endpoint(&mut self) -> io::Result<String> {
        let socket = self.reserved.insert(TcpSocket::new_v4()?);
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
        let port = socket.local_addr()?.port();
        Ok(match self.own_ip.filter(|ip| !ip.is_loopback()) {
            Some(ip) => SocketAddr::new(ip, port).to_string(),
            None => format!("{}:{port}", self.master_addr),
        })
    }

    /// The interface that Gloo must be told to use, if it would otherwise pick one that peers cannot reach.
    pub(crate) fn interface(&self, store: &StoreAddress) -> Option<String> {
        let coordinator_ip = store.coordinator_ip.filter(|_| !self.name_works)?;
        let ip = self.own_ip.filter(|ip| !ip.is_loopback()).unwrap_or(coordinator_ip);
        if_addrs::get_if_addrs()
            .ok()?
            .into_iter()
            .find(|interface| interface.ip() == ip)
            .map(|interface| interface.name)
    }
}
