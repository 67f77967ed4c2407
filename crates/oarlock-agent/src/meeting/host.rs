//! The coordinator's shell: gives the state machine its sockets and its clock.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use oarlock_gang::{Command, Coordinator, Input, NodeId};
use oarlock_os::{Sender, sleep_until};
use oarlock_types::{Event, Join, NodeSpec, Order, Policy, Report, RunId, StoreAddress};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::torch_store::{self, TorchStore};
use super::{handshake, horovod, network};
use crate::Notices;
use crate::products::Products;

const GREETING_PATIENCE: Duration = Duration::from_secs(60);
const FAREWELL_PATIENCE: Duration = Duration::from_secs(5);
/// PyTorch's own switch for having rank 0 serve the store.
const RANK_SERVES_STORE: &str = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE";

struct Host {
    run: RunId,
    secret: String,
    notices: Notices,
    inputs: mpsc::UnboundedSender<Input>,
    nodes: RefCell<BTreeMap<NodeId, Sender<Order>>>,
    last_id: Cell<u64>,
    torch_store: RefCell<Rc<TorchStore>>,
    horovod: RefCell<Rc<horovod::Rendezvous>>,
    address: RefCell<StoreAddress>,
    products: Rc<RefCell<Products>>,
}

/// Runs until the other nodes have heard the outcome. `products` gets the last attempt's before anyone does.
pub(super) fn run(
    spec: &NodeSpec,
    listeners: Vec<TcpListener>,
    port: u16,
    own_node: DuplexStream,
    notices: Notices,
    products: Rc<RefCell<Products>>,
) -> impl Future<Output = ()> + use<> {
    let (inputs, queue) = mpsc::unbounded_channel();
    let served = spec.job.variable(RANK_SERVES_STORE).as_deref() != Some("1");
    let host = Rc::new(Host {
        run: spec.job.call().map_or(&spec.run, |call| &call.run).clone(),
        secret: spec.rendezvous.secret.clone(),
        notices,
        inputs,
        nodes: RefCell::default(),
        last_id: Cell::new(NodeId::HOST.0),
        torch_store: RefCell::default(),
        horovod: RefCell::default(),
        products,
        address: RefCell::new(StoreAddress { port, served, coordinator_ip: None }),
    });
    let policy = spec.job.policy.clone();
    async move {
        let mut doors = JoinSet::new();
        doors.spawn_local(host.clone().converse(NodeId::HOST, own_node));
        for listener in listeners {
            doors.spawn_local(host.clone().accept(listener));
        }
        host.coordinate(policy, queue).await;
        let farewells = host.nodes.take();
        timeout(FAREWELL_PATIENCE, join_all(farewells.values().map(Sender::flush))).await.ok();
    }
}

impl Host {
    async fn coordinate(&self, policy: Policy, mut inputs: mpsc::UnboundedReceiver<Input>) {
        let (mut coordinator, began) = (Coordinator::new(policy), Instant::now());
        while !coordinator.has_ended() {
            let input = tokio::select! {
                biased;
                Some(input) = inputs.recv() => input,
                () = sleep_until(coordinator.deadline().map(|deadline| began + deadline)) => Input::Tick,
            };
            coordinator
                .handle(began.elapsed(), input)
                .into_iter()
                .for_each(|command| self.carry_out(command));
        }
    }

    fn carry_out(&self, command: Command) {
        match command {
            Command::Send(node, mut order) => {
                if let Order::Start(assignment) = &mut order {
                    assignment.store = self.address.borrow().clone();
                }
                self.nodes.borrow().get(&node).inspect(|node| node.send(&order));
            }
            Command::Publish(event) => {
                if matches!(event, Event::AttemptStarted { .. }) {
                    self.renew_rendezvous();
                    self.products.take();
                }
                let order = Order::Record(event);
                self.nodes.borrow().values().for_each(|node| node.send(&order));
            }
        }
    }

    /// No attempt sees a key of an earlier one.
    fn renew_rendezvous(&self) {
        self.torch_store.take();
        self.horovod.take();
        let mut address = self.address.borrow_mut();
        if !address.served
            && let Ok(free) = std::net::TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr())
        {
            address.port = free.port();
        }
    }

    async fn accept(self: Rc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(spawn_local(self.clone().admit(stream))),
                // Out of descriptors, most likely. Those in use will be freed.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// Agents and ranks share the port, and differ in their first byte.
    async fn admit(self: Rc<Self>, mut stream: TcpStream) -> io::Result<()> {
        network::tune(&stream)?;
        let mut first = [0];
        timeout(GREETING_PATIENCE, stream.peek(&mut first)).await??;
        if horovod::begins_request(first[0]) {
            let rendezvous = self.horovod.borrow().clone();
            return timeout(GREETING_PATIENCE, rendezvous.serve(stream)).await?;
        }
        if first[0] != handshake::GREETING[0] {
            let store = self.torch_store.borrow().clone();
            if let Err(torch_store::Error::Unknown(request)) = store.serve(stream).await {
                let advice = format!("set {RANK_SERVES_STORE}=1 to have rank 0 serve it");
                self.notices
                    .warn(format!("this PyTorch sent its store the unknown request {request}; {advice}"));
            }
            return Ok(());
        }
        timeout(GREETING_PATIENCE, handshake::as_host(&mut stream, &self.secret)).await??;
        let reached_at = stream.local_addr()?.ip();
        if !reached_at.is_loopback() {
            self.address.borrow_mut().coordinator_ip = Some(reached_at);
        }
        self.last_id.update(|id| id + 1);
        self.clone().converse(NodeId(self.last_id.get()), stream).await;
        Ok(())
    }

    async fn converse(self: Rc<Self>, node: NodeId, stream: impl AsyncRead + AsyncWrite + 'static) {
        let (sender, receiver) = oarlock_os::link::<RunId, Join>(stream);
        let mut receiver = receiver.bounded();
        sender.send(&self.run);
        let Some(join) = receiver.next().await else { return };
        self.nodes.borrow_mut().insert(node, sender.cast());
        self.inputs.send(Input::Joined(node, join)).ok();
        let mut reports = receiver.cast::<Report>();
        while let Some(report) = reports.next().await {
            match report {
                Report::Produced { rank, product } => self.products.borrow_mut().add(rank, product),
                report => _ = self.inputs.send(Input::Reported(node, report)),
            }
        }
        self.nodes.borrow_mut().remove(&node);
        self.inputs.send(Input::Disconnected(node)).ok();
    }
}
