//! The coordinator's shell: gives the state machine its sockets and its clock.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use oarlock_gang::{Command, Coordinator, Input, NodeId};
use oarlock_os::{Sender, sleep_until};
use oarlock_types::{Event, Join, NodeSpec, Order, Report, StoreAddress, Welcome};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::torch_store::{self, TorchStore};
use super::{Contest, Pulse, handshake, horovod, network};
use crate::Notices;
use crate::products::Products;

const GREETING_PATIENCE: Duration = Duration::from_secs(60);
const FAREWELL_PATIENCE: Duration = Duration::from_secs(5);
/// PyTorch's own switch for having rank 0 serve the store.
const RANK_SERVES_STORE: &str = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE";

pub(super) struct Host {
    spec: NodeSpec,
    welcome: Welcome,
    notices: Notices,
    inputs: mpsc::UnboundedSender<Input>,
    queue: Cell<Option<mpsc::UnboundedReceiver<Input>>>,
    nodes: RefCell<BTreeMap<NodeId, Sender<Order>>>,
    last_id: Cell<u64>,
    /// Each serves one connection, and ends with the coordinator.
    conversations: RefCell<JoinSet<io::Result<()>>>,
    torch_store: RefCell<Rc<TorchStore>>,
    horovod: RefCell<Rc<horovod::Rendezvous>>,
    address: RefCell<StoreAddress>,
    /// Has the last attempt's before anyone hears the outcome.
    products: Rc<RefCell<Products>>,
}

impl Host {
    pub(super) fn new(
        spec: NodeSpec,
        welcome: Welcome,
        port: u16,
        notices: Notices,
        products: Rc<RefCell<Products>>,
    ) -> Rc<Self> {
        let (inputs, queue) = mpsc::unbounded_channel();
        let served = spec.job.variable(RANK_SERVES_STORE).as_deref() != Some("1");
        Rc::new(Self {
            spec,
            welcome,
            notices,
            inputs,
            queue: Cell::new(Some(queue)),
            nodes: RefCell::default(),
            last_id: Cell::new(NodeId::HOST.0),
            conversations: RefCell::default(),
            torch_store: RefCell::default(),
            horovod: RefCell::default(),
            products,
            address: RefCell::new(StoreAddress { port, served, coordinator_ip: None }),
        })
    }

    /// Runs until the other nodes have heard the outcome, or until another coordinator has taken over.
    pub(super) async fn run(
        self: Rc<Self>,
        listeners: Vec<TcpListener>,
        opened: oneshot::Receiver<()>,
        own_node: DuplexStream,
        contest: Option<Contest>,
    ) {
        let mut doors = JoinSet::new();
        doors.spawn_local(self.clone().converse(NodeId::HOST, own_node));
        opened.await.ok();
        for listener in listeners {
            doors.spawn_local(self.clone().accept(listener));
        }
        self.coordinate(contest).await;
        let farewells = self.nodes.take();
        timeout(FAREWELL_PATIENCE, join_all(farewells.values().map(Sender::flush))).await.ok();
        self.conversations.take();
    }

    async fn coordinate(&self, mut contest: Option<Contest>) {
        let (mut coordinator, began) = (Coordinator::new(self.spec.job.policy.clone()), Instant::now());
        let Some(mut inputs) = self.queue.take() else { return };
        let mut losing = None;
        while !coordinator.has_ended() {
            losing = contest.clone().filter(|_| coordinator.is_in_doubt()).map(|contest| {
                losing.unwrap_or_else(|| Box::pin(async move { contest.lost(&self.spec).await }))
            });
            let input = tokio::select! {
                biased;
                Some(input) = inputs.recv() => input,
                () = sleep_until(coordinator.deadline().map(|deadline| began + deadline)) => Input::Tick,
                Some(()) = OptionFuture::from(losing.as_mut()) => return,
            };
            for command in coordinator.handle(began.elapsed(), input) {
                match command {
                    Command::Send(node, order) => self.send(node, order, contest.as_ref()),
                    Command::Publish(event) => self.publish(event),
                    Command::Claim if self.claim(contest.as_mut()).await => {
                        _ = self.inputs.send(Input::Claimed)
                    }
                    Command::Claim => return,
                }
            }
        }
    }

    async fn claim(&self, contest: Option<&mut Contest>) -> bool {
        let Some(contest) = contest else { return true };
        let is_heir = contest.rival.is_some();
        match contest.claim().await {
            Ok(false) => return false,
            Ok(true) => self.send(NodeId::HOST, Order::Term(contest.term), None),
            // Nor can an heir claim it in a store that is out of reach or full.
            Err(error) => {
                self.notices.warn(format!("the store cannot say which nodes are to go on: {error}"));
                return !is_heir;
            }
        }
        true
    }

    fn send(&self, node: NodeId, mut order: Order, contest: Option<&Contest>) {
        if let Order::Start(assignment) = &mut order {
            (assignment.store, assignment.term) =
                (self.address.borrow().clone(), contest.map_or(0, |contest| contest.term));
        }
        self.nodes.borrow().get(&node).inspect(|node| node.send(&order));
    }

    fn publish(&self, event: Event) {
        if let Event::AttemptStarted { nodes, .. } = event {
            self.renew_rendezvous();
            self.products.borrow_mut().begin_attempt(nodes == self.spec.job.policy.max_nodes);
        }
        let order = Order::Record(event);
        self.nodes.borrow().values().for_each(|node| node.send(&order));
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
                Ok((stream, _)) => {
                    let mut conversations = self.conversations.borrow_mut();
                    while conversations.try_join_next().is_some() {}
                    conversations.spawn_local(self.clone().admit(stream));
                }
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
        timeout(GREETING_PATIENCE, handshake::as_host(&mut stream, &self.spec.rendezvous.secret)).await??;
        let reached_at = stream.local_addr()?.ip();
        if !reached_at.is_loopback() {
            self.address.borrow_mut().coordinator_ip = Some(reached_at);
        }
        self.last_id.update(|id| id + 1);
        self.clone().converse(NodeId(self.last_id.get()), stream).await;
        Ok(())
    }

    async fn converse(self: Rc<Self>, node: NodeId, stream: impl AsyncRead + AsyncWrite + 'static) {
        let (sender, receiver) = oarlock_os::link::<Welcome, Join>(stream);
        let mut receiver = receiver.bounded();
        sender.send(&self.welcome);
        let Some(join) = receiver.next().await else { return };
        self.nodes.borrow_mut().insert(node, sender.cast());
        self.inputs.send(Input::Joined(node, join)).ok();
        let mut reports = receiver.cast::<Report>();
        let mut pulse = Pulse::new(&self.spec.job.policy, node != NodeId::HOST);
        while let Some(report) = pulse.next(&mut reports, || self.send(node, Order::Heartbeat, None)).await {
            match report {
                Report::Heartbeat => {}
                Report::Produced { rank, product } => self.products.borrow_mut().add(rank, product),
                report => _ = self.inputs.send(Input::Reported(node, report)),
            }
        }
        self.nodes.borrow_mut().remove(&node);
        self.inputs.send(Input::Disconnected(node)).ok();
    }
}
