//! The driver of one Python process: runs its workflows and tasks, and outlives it while they go on.

mod exports;
mod fit;
mod handles;
mod job;
mod machine;
mod own_output;
mod protocol;
mod records;
mod requests;
mod reuse;
mod run;
mod scheduler;
mod submit;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use oarlock_os::Scratch;
use oarlock_store::Store;
use oarlock_types::{Installation, Location, Place, ProcessId, Signal, size, variables};
use serde::Serialize;
use serde_json::json;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::spawn_local;

use self::machine::Machine;
use self::protocol::Request;
use self::run::RunState;
use crate::Error;
use crate::agents::Agents;
use crate::cluster::{Cluster, Venue};
use crate::display::{Labels, Live, transfer_line};
use crate::supervisor::Interrupt;
use crate::watcher::Watcher;

const REDRAW: Duration = Duration::from_millis(100);
const SOCKET: &str = "driver";
/// A smaller transfer is not worth a line where there is no bar.
const NOTABLE_TRANSFER: u64 = 64 << 20;

/// How the SDK reaches this driver and the store's blobs.
#[derive(Serialize)]
struct Address {
    scratch: PathBuf,
    blobs: PathBuf,
    store: String,
    /// Holds a directory with each run's code.
    code: PathBuf,
    /// Jobs wait in a cluster's queue.
    queues: bool,
    /// They run in pods, which get neither this machine's files nor its variables.
    in_pods: bool,
    pod_variables: Vec<serde_json::Value>,
}

struct Driver {
    address: Address,
    caller: ProcessId,
    store: Store,
    /// False if `store` is only a stand-in that goes with this process.
    is_recording: bool,
    live: Rc<Live>,
    agents: Agents,
    machine: Machine,
    /// Where jobs run, if not here.
    cluster: Option<Rc<Cluster>>,
    /// In the order in which they began.
    runs: watch::Sender<Vec<Rc<RunState>>>,
    watchers: RefCell<HashMap<String, Rc<Watcher>>>,
    /// How many of the caller's requests are under way. Only then is the terminal ours to draw on.
    caller_waits: Cell<u32>,
    own_output: RefCell<Option<OwnedFd>>,
    /// The tasks of which the user has been told that they lack their GPUs or CPUs.
    told: RefCell<HashSet<String>>,
    /// Each a job, and a job whose status it has asked for.
    polling: RefCell<HashSet<(String, String)>>,
}

/// `lifeline` takes the driver's address, and closes when the caller ends. `own_output` is what a detached
/// caller prints. A rank's driver has its scratch directory `within` that of the driver which the rank has lost.
pub fn serve(
    lifeline: OwnedFd,
    own_output: Option<OwnedFd>,
    within: Option<PathBuf>,
    installation: Installation,
) -> io::Result<()> {
    let scratch = Scratch::create(within)?;
    let served = oarlock_os::block_on(async {
        let lifeline = oarlock_os::unix_stream(lifeline)?;
        let caller = oarlock_os::identify(lifeline.peer_cred()?.pid().unwrap_or_default());
        let (greeting, mut farewell) = oarlock_os::link::<serde_json::Value, ()>(lifeline);
        let mut signals = oarlock_os::signals(&Signal::with_warning(&Signal::STOPPING))?;
        let live = Rc::new(Live::start(Labels::Alone, false)?);
        let driver = match Driver::start(&scratch, caller, live.clone(), installation, own_output).await {
            Ok(driver) => driver,
            Err(error) => {
                greeting.send(&json!({"error": error.to_string()}));
                greeting.flush().await;
                return Ok(());
            }
        };
        greeting.send(&json!({"reply": driver.address}));
        let mut runs = driver.runs.subscribe();
        let mut has_caller = true;
        while has_caller || !runs.borrow_and_update().is_empty() {
            tokio::select! {
                _ = farewell.next(), if has_caller => {
                    has_caller = false;
                    driver.open_runs().iter().for_each(|run| driver.lose_caller(run));
                    live.fall_silent();
                }
                Some(signal) = signals.recv() => driver.open_runs().iter().for_each(|run| match signal {
                    Signal::USR1 => run.warn(),
                    // Slurm sends it to all processes of a job, and that job's steward decides what follows.
                    Signal::TERM if std::env::var_os(variables::OWN_JOB).is_some() => {}
                    signal => run.stop(Interrupt::Signal(signal)),
                }),
                _ = runs.changed() => {}
            }
        }
        driver.agents.close().await;
        own_output::drain().await;
        Ok(())
    });
    scratch.remove();
    served?
}

impl Driver {
    async fn start(
        scratch: &Scratch,
        caller: ProcessId,
        live: Rc<Live>,
        installation: Installation,
        own_output: Option<OwnedFd>,
    ) -> Result<Rc<Self>, Error> {
        let profile = oarlock_store::profile(None)?;
        let venue = Venue::of(&profile);
        let agents = Agents::new(installation.clone(), scratch, live.clone())?;
        let store = if venue.is_some() {
            let location = profile.location()?;
            Some(oarlock_os::off_loop(|| Store::create(location)).await?)
        } else {
            // It starts up while the caller is still looking at its first call.
            agents.get_ready();
            crate::open_store(profile.location()?, &live).await?
        };
        let is_recording = store.is_some();
        let stand_in = || {
            let local = scratch.path.join("store");
            Store::create(Location {
                place: Place::Directory(local.clone()),
                local,
                chosen: true,
                is_crowded: false,
            })
        };
        let store = store.map_or_else(stand_in, Ok)?;
        // A socket's path may be only 107 bytes long, which a cluster's TMPDIR can use up.
        let directory = fs_err::File::open(&scratch.path)?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd()))?;
        let driver = Rc::new(Self {
            address: Address {
                scratch: scratch.path.clone(),
                blobs: store.location.local.clone(),
                store: store.location.place.to_string(),
                code: if venue.as_ref().is_some_and(Venue::is_near) {
                    store.batches()
                } else {
                    scratch.path.clone()
                },
                queues: venue.as_ref().is_some_and(Venue::queues),
                in_pods: venue.as_ref().is_some_and(|venue| !venue.is_near()),
                pod_variables: venue.as_ref().map(Venue::variables).unwrap_or_default(),
            },
            caller,
            store,
            is_recording,
            agents,
            machine: Machine::new(venue.as_ref())?,
            cluster: venue.map(|venue| Cluster::new(venue, installation, live.clone())),
            live,
            runs: watch::Sender::new(Vec::new()),
            watchers: RefCell::default(),
            caller_waits: Cell::new(0),
            told: RefCell::default(),
            polling: RefCell::default(),
            own_output: RefCell::new(own_output),
        });
        spawn_local(driver.clone().accept(listener));
        spawn_local(driver.clone().keep_drawing());
        Ok(driver)
    }

    fn open_runs(&self) -> Vec<Rc<RunState>> {
        self.runs.borrow().clone()
    }

    async fn accept(self: Rc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(spawn_local(self.clone().converse(stream))),
                // Out of descriptors, most likely. Those in use will be freed.
                Err(_) => tokio::time::sleep(REDRAW).await,
            }
        }
    }

    async fn converse(self: Rc<Self>, stream: UnixStream) {
        let is_caller = stream.peer_cred().is_ok_and(|peer| peer.pid() == Some(self.caller.pid));
        let (replies, mut requests) = oarlock_os::link::<serde_json::Value, Request>(stream);
        while let Some(request) = requests.next().await {
            let is_a_wait = matches!(request, Request::Wait { .. });
            let draws = is_caller && !matches!(request, Request::Submit { .. } | Request::Status { .. });
            self.caller_waits.update(|waits| waits + u32::from(draws));
            let reply = tokio::select! {
                reply = self.answer(request, is_caller) => Some(reply),
                // The asker was interrupted, and has hung up.
                _ = requests.next(), if is_a_wait => None,
            };
            self.caller_waits.update(|waits| waits - u32::from(draws));
            if draws {
                self.live.settle().await;
            }
            match reply {
                Some(Ok(reply)) => replies.send(&json!({"reply": reply})),
                Some(Err(error)) => replies.send(&json!({"error": error.to_string()})),
                None => return,
            }
        }
    }

    async fn keep_drawing(self: Rc<Self>) {
        let (mut before, mut has_told) = (0, false);
        loop {
            tokio::time::sleep(REDRAW).await;
            self.agents.dismiss_the_long_idle();
            let (ours, theirs) = (self.store.progress.get(), self.live.uploads());
            if ours.0 == ours.1 {
                before = ours.1;
            }
            let (done, total) = (ours.0.saturating_sub(before) + theirs.0, ours.1 - before + theirs.1);
            if !self.live.can_redraw.get() {
                if total >= NOTABLE_TRANSFER && !has_told {
                    self.live.say(format!("moving {} to or from S3", size::brief(total)));
                }
                has_told = total >= NOTABLE_TRANSFER;
            } else if self.caller_waits.get() > 0 {
                let runs = self.open_runs();
                let tables = runs
                    .iter()
                    .filter(|run| run.has_many_jobs() && !run.is_idle())
                    .flat_map(|run| run.table.borrow().lines());
                self.live.footer(
                    (done < total).then(|| transfer_line(done, total)).into_iter().chain(tables).collect(),
                );
            }
        }
    }
}
