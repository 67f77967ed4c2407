//! Agents as children of this process.

use std::collections::BTreeMap;
use std::io::{self, PipeReader};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::rc::Rc;

use oarlock_os::{Child, Children, Exit, Sender, inherit};
use oarlock_types::{Control, NodeSpec, Notice};
use tokio::sync::mpsc;

pub enum AgentEvent {
    Notice(Box<Notice>),
    Exited(Exit),
}

struct Agent {
    child: Child,
    control: Sender<Control>,
    /// Held open only, so that the ranks' lifelines last as long as either of us does.
    _lifelines: UnixStream,
}

pub struct Local {
    children: Rc<Children>,
    agents: BTreeMap<u32, Agent>,
    events: mpsc::UnboundedReceiver<(u32, AgentEvent)>,
    reporter: mpsc::UnboundedSender<(u32, AgentEvent)>,
}

impl Local {
    pub fn new() -> io::Result<Self> {
        let (reporter, events) = mpsc::unbounded_channel();
        Ok(Self { children: Children::adopt_all()?, agents: BTreeMap::new(), events, reporter })
    }

    /// Starts the agent of node `index`, and returns the pipe that carries its live output.
    pub fn start(&mut self, index: u32, spec: &NodeSpec) -> io::Result<PipeReader> {
        let (ours, theirs) = UnixStream::pair()?;
        let (deposit, withdraw) = UnixStream::pair()?;
        let (output, their_output) = io::pipe()?;
        let mut command = Command::new(&spec.installation.python);
        command.args(["-S", "-P"]).arg(spec.installation.package.join("_engine.py")).arg("agent");
        let fds = [
            inherit(&mut command, theirs),
            inherit(&mut command, their_output),
            inherit(&mut command, deposit),
            inherit(&mut command, withdraw.try_clone()?),
        ];
        let (child, _) =
            self.children.spawn(command.args(fds.map(|fd| fd.to_string())).stdout(Stdio::null()))?;

        let (sender, mut notices) = oarlock_os::link::<NodeSpec, Notice>(oarlock_os::unix_stream(ours)?);
        sender.send(spec);
        let (reporter, watched) = (self.reporter.clone(), child.clone());
        tokio::task::spawn_local(async move {
            while let Some(notice) = notices.next().await {
                reporter.send((index, AgentEvent::Notice(Box::new(notice)))).ok();
            }
            reporter.send((index, AgentEvent::Exited(watched.wait().await))).ok();
        });
        self.agents.insert(index, Agent { child, control: sender.cast(), _lifelines: withdraw });
        Ok(output)
    }

    pub fn is_empty(&self) -> bool {
        self.agents.is_empty()
    }

    pub fn tell(&self, nodes: impl std::ops::RangeBounds<u32>, request: Control) {
        self.agents.range(nodes).for_each(|(_, agent)| agent.control.send(&request));
    }

    /// For an agent that no longer listens.
    pub fn kill(&self, index: u32) {
        self.agents.get(&index).inspect(|agent| agent.child.kill());
    }

    /// Safe to cancel. An `Exited` event is to be followed by `bury`.
    pub async fn next(&mut self) -> Option<(u32, AgentEvent)> {
        self.events.recv().await
    }

    /// Ends every process that a dead agent left behind.
    pub async fn bury(&mut self, index: u32) {
        let dead = self.agents.remove(&index);
        if self.agents.is_empty() {
            self.children.sweep_all().await;
        } else {
            self.children.sweep(|session| self.agents.values().any(|agent| agent.child.pid == session)).await;
        }
        drop(dead);
    }
}
