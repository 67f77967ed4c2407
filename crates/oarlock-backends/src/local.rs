//! Agents as children of this process.

use std::cell::{OnceCell, RefCell};
use std::io::{self, PipeReader};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;

use oarlock_os::{Child, Children, Exit, Receiver, Sender, inherit};
use oarlock_types::{Control, Installation, Notice};

pub struct Agent {
    child: Child,
    control: Sender<Control>,
    notices: Receiver<Notice>,
    /// Held open only, so that the ranks' lifelines last as long as either of us does.
    _lifelines: UnixStream,
}

impl Agent {
    pub fn tell(&self, request: &Control) {
        self.control.send(request);
    }

    /// Its next notice, or how it ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<Notice, Exit> {
        match self.notices.next().await {
            Some(notice) => Ok(notice),
            None => Err(self.child.wait().await),
        }
    }

    pub fn is_running(&self) -> bool {
        self.child.is_running()
    }

    pub fn is_stopped(&self) -> bool {
        oarlock_os::is_stopped(self.child.pid)
    }

    /// For an agent that no longer listens.
    pub fn kill(&self) {
        self.child.kill();
    }
}

pub struct Local {
    /// Made with the first agent. A driver that starts none leaves its children to whoever started them.
    children: OnceCell<Rc<Children>>,
    installation: Installation,
    scratch: PathBuf,
    started: RefCell<Vec<Child>>,
}

impl Local {
    pub fn new(installation: Installation, scratch: PathBuf) -> Self {
        Self { children: OnceCell::new(), installation, scratch, started: RefCell::default() }
    }

    /// Returns the pipe that carries the agent's live output too.
    pub fn start(&self) -> io::Result<(Agent, PipeReader)> {
        let (ours, theirs) = UnixStream::pair()?;
        let (deposit, withdraw) = UnixStream::pair()?;
        let (output, their_output) = io::pipe()?;
        let mut command = Command::new(&self.installation.python);
        command.args(self.installation.engine_args()).arg("agent");
        let fds = [
            inherit(&mut command, theirs),
            inherit(&mut command, their_output),
            inherit(&mut command, deposit),
            inherit(&mut command, withdraw.try_clone()?),
        ];
        // An agent may outlive its driver, and must not keep the reader of the driver's output waiting.
        command
            .args(fds.map(|fd| fd.to_string()))
            .arg(&self.scratch)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let children = self.children.get().cloned().map_or_else(Children::adopt_all, Ok)?;
        let (child, _) = self
            .children
            .get_or_init(|| children)
            .spawn(command.env_remove(oarlock_types::variables::DETACHED))?;
        self.started.borrow_mut().retain(Child::is_running);
        self.started.borrow_mut().push(child.clone());
        let (control, notices) = oarlock_os::link(oarlock_os::unix_stream(ours)?);
        Ok((Agent { child, control, notices, _lifelines: withdraw }, output))
    }

    /// Ends every process that dead agents have left behind.
    pub async fn bury(&self) {
        let is_agents =
            |session| self.started.borrow().iter().any(|agent| agent.pid == session && agent.is_running());
        if let Some(children) = self.children.get() {
            children.sweep(is_agents).await;
        }
    }

    /// Waits for the agents, which have been dismissed, and ends whatever is left.
    pub async fn close(&self) {
        let started = self.started.borrow().clone();
        for agent in started {
            agent.wait().await;
        }
        if let Some(children) = self.children.get() {
            children.sweep_all().await;
        }
    }

    pub fn kill_all(&self) {
        self.started.borrow().iter().for_each(Child::kill);
    }
}
