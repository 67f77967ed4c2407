//! The first process of each pod. Pod 0's is the job's steward, and posts each stint in the store for the others.

mod bulletins;
mod driver;
mod inquest;
mod leader;
mod peer;
mod place;

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use oarlock_backends::kubernetes::{BEGUN, EVICTED, HOME, VERDICT};
use oarlock_backends::slurm::Step;
use oarlock_os::off_loop;
use oarlock_store::{Profile, Run, Store};
use oarlock_types::{Failure, FailureKind, Installation, Location, RunId, Signal, Standing, variables};
use tokio::sync::mpsc::UnboundedReceiver;

use self::bulletins::Bulletins;
use self::place::Place;
use super::crew::Crew;
use crate::Error;
use crate::cluster::kubernetes::{HURRY, Parcel};
use crate::cluster::posting::{Receipt, Terms, VERSION, Word};
use crate::cluster::{Cargo, Posted, Posting, SOURCES};

/// A node passes an eviction over until it has met its coordinator.
const REPEAT: Duration = Duration::from_secs(1);
/// How long an eviction waits for the store to say whether it is a cancellation.
const STORE_PATIENCE: Duration = Duration::from_secs(2);

pub struct Orders {
    /// The run that holds the parcel.
    pub run: RunId,
    /// The name of the job's first object.
    pub job: String,
    pub first_node: u32,
    /// An operator has started this pod, and each time that it does is a run of its own.
    pub is_export: bool,
    /// Of S3, unless the pod's own variables say.
    pub endpoint: Option<String>,
    pub region: Option<String>,
}

struct Pod {
    orders: Orders,
    installation: Installation,
    home: PathBuf,
    run: Run,
    parcel: Parcel,
    place: Place,
    bulletins: Bulletins,
    /// The bulletins are those of all uses of an export, so one that ends a run may be old.
    is_reused: bool,
    signals: UnboundedReceiver<Signal>,
    /// It has had SIGTERM.
    is_leaving: bool,
}

/// How a pod ends.
#[derive(Clone, Copy)]
enum Exit {
    Done = 0,
    /// It takes the Job with it.
    Failed = 1,
    /// Another pod may do better, and the Job counts this one.
    Troubled = 75,
    /// Another pod is to take its place.
    Evicted = EVICTED as isize,
}

/// For this process and all below it.
fn set_variable(name: &str, value: Option<impl AsRef<std::ffi::OsStr>>) {
    // SAFETY: no other thread of this process is resolving a name, or running other C code that reads them.
    unsafe { value.map_or_else(|| std::env::remove_var(name), |value| std::env::set_var(name, value)) }
}

/// Returns the exit status.
pub fn serve(orders: Orders, installation: Installation) -> Result<i32, Error> {
    let is_set = |names: &[&str]| names.iter().any(|name| std::env::var_os(name).is_some());
    if !is_set(&["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"]) {
        set_variable("AWS_ENDPOINT_URL_S3", orders.endpoint.as_ref());
    }
    if !is_set(&["AWS_REGION", "AWS_DEFAULT_REGION"]) {
        set_variable("AWS_REGION", orders.region.as_ref());
    }
    let scratch = oarlock_os::Scratch::create(Some(PathBuf::from(HOME)).filter(|home| home.is_dir()))?;
    set_variable(variables::POD, Some(&scratch.path));
    set_variable(variables::OWN_JOB, Some(&orders.job));
    if !rustix::process::geteuid().is_root() {
        // An image has no entry for most users, and libraries want a name and a home.
        set_variable("USER", std::env::var_os("USER").or(Some("oarlock".into())));
        set_variable(
            "HOME",
            std::env::var_os("HOME").filter(|home| home != "/").or(Some(scratch.path.clone().into())),
        );
    }
    let location = Location { is_crowded: true, ..Profile::default().location()? };
    let run = Store::attach(location.clone())?.run(orders.run.clone());
    let owner = std::env::var(variables::POD_OWNER).unwrap_or_default();
    let bulletins = Bulletins(run.pods(&format!("{}{owner}", orders.job)));
    let (locker, is_reused) = (bulletins.0.clone(), orders.is_export && owner.is_empty());
    let exit = oarlock_os::block_on(async {
        // As a container's first process, it would not hear SIGTERM without a handler.
        let (mut signals, home) = (oarlock_os::signals(&[Signal::TERM, Signal::INT])?, scratch.path.clone());
        let parcel = tokio::select! {
            parcel = async { reach(location).await?; fetch(&orders, &run, &bulletins, home.clone()).await } => parcel?,
            _ = signals.recv() => return Ok(Exit::Evicted),
        };
        let Some(parcel) = parcel else { return Ok(Exit::Done) };
        let unset = parcel.variables.iter().filter(|(name, _)| std::env::var_os(name).is_none());
        unset.for_each(|(name, value)| set_variable(name, Some(value)));
        set_variable(variables::ON, Some(&parcel.heritage.profile_name));
        let (place, is_leaving) = (Place::take(&orders, &parcel)?, false);
        let mut pod =
            Pod { orders, installation, home, run, parcel, place, bulletins, is_reused, signals, is_leaving };
        match (&pod.parcel.cargo, pod.place.node_rank) {
            (Cargo::Drive, _) => pod.drive().await,
            (_, 0) => pod.lead().await,
            _ => pod.follow().await,
        }
    })?;
    Ok(match exit {
        Ok(exit) => exit,
        Err(Error::Refused(cause)) => {
            // The pod's own log goes with the pod.
            locker.create(VERDICT, &Standing::Failed(Failure::new(FailureKind::Startup, cause.clone()))).ok();
            return Err(Error::Refused(cause));
        }
        // As in a long outage of the store.
        Err(error) => (super::say(&format!("error: {error}")), Exit::Troubled).1,
    } as i32)
}

/// An outage is waited out by the requests that follow, and a lack of credentials is not.
async fn reach(location: Location) -> Result<(), Error> {
    match off_loop(|| Store::open(location)).await {
        Err(oarlock_store::Error::Io(error)) if error.kind() != ErrorKind::PermissionDenied => Ok(()),
        opened => Ok(opened.map(drop)?),
    }
}

/// `None` if the job has ended, and its parcel is gone.
async fn fetch(
    orders: &Orders,
    run: &Run,
    bulletins: &Bulletins,
    home: PathBuf,
) -> Result<Option<Parcel>, Error> {
    let (parcels, locker) = (run.parcels(orders.is_export), bulletins.0.clone());
    let (name, store) = (orders.job.clone(), run.store.clone());
    let unpacked = off_loop(move || match Parcel::find(&parcels, &name)? {
        Some(mut parcel) => parcel.unpack(&store, &parcels, &home).map(|()| Some(parcel)),
        None => Ok(None),
    });
    match unpacked.await? {
        None if off_loop(move || locker.bytes(BEGUN)).await?.is_none() => Err(Error::Refused(format!(
            "this pod finds no job of run {} in {}; it sees another store than its submitter did, or the run was removed",
            run.id.id, run.store.location.place
        ))),
        parcel => Ok(parcel),
    }
}

/// What came while a stint ran.
#[derive(Default)]
struct Heard {
    cancel: bool,
    /// Another steward has posted since.
    later_bulletin: bool,
}

impl Pod {
    fn join_timeout(&self) -> Duration {
        Duration::try_from_secs_f64(self.parcel.heritage.profile.join_timeout).unwrap_or_default()
    }

    fn sources(&self) -> PathBuf {
        self.home.join(SOURCES)
    }

    /// Runs this pod's node of one stint, whose coordinator is at `host`. `job` has its generation.
    async fn stint(
        &mut self,
        (work, terms): (Posted, Terms),
        host: String,
        (job, generation): (&str, u32),
        prefix: String,
    ) -> Result<(Option<Receipt>, Heard), Error> {
        let Place { node_rank, nodes, cpus, .. } = self.place;
        let (run, number) = (self.run.store.run(terms.run.clone()), terms.stint.number);
        let step = Step {
            task: node_rank,
            tasks: nodes,
            nodes,
            first_host: host,
            cpus,
            name: self.orders.job.clone(),
        };
        let posting = Posting {
            work,
            version: VERSION.into(),
            terms,
            location: (*run.store.location).clone(),
            prefix,
            receipt: self.home.join(format!("receipt.{number}")),
            pod: Some((step, self.join_timeout())),
        };
        let mut words = vec![self.installation.python.clone().into()];
        words.extend(self.installation.engine_args().into_iter().chain(["node".into()]));
        let (crew, mut heard) = (Crew::start(&words, &posting, None)?, Heard::default());
        let bulletins = self.bulletins.clone();
        let mut news = std::pin::pin!(async {
            loop {
                tokio::time::sleep(bulletins::slowest(nodes)).await;
                if bulletins.get(number + 1).await.is_ok_and(|next| next.is_some()) {
                    return Heard { later_bulletin: true, ..Heard::default() };
                } else if node_rank == 0 && super::is_cancelled(&run, generation, job).await {
                    return Heard { cancel: true, ..Heard::default() };
                }
            }
        });
        loop {
            tokio::select! {
                () = crew.ended() => break,
                Some(_) = self.signals.recv(), if !self.is_leaving => {
                    self.is_leaving = true;
                    let asked = tokio::time::timeout(STORE_PATIENCE, super::is_cancelled(&run, generation, job));
                    heard.cancel |= asked.await.unwrap_or_default();
                }
                () = tokio::time::sleep(REPEAT), if self.is_leaving || heard.cancel => {
                    let locker = self.bulletins.0.clone();
                    if heard.cancel && off_loop(move || locker.bytes(HURRY)).await.is_ok_and(|it| it.is_some()) {
                        crew.tell(Word::Kill);
                    }
                }
                news = &mut news, if !heard.cancel && !heard.later_bulletin => heard = news,
            }
            match heard {
                // Its own successor runs the job now, so it must record nothing more.
                Heard { later_bulletin: true, .. } if node_rank == 0 => return Ok((None, heard)),
                Heard { later_bulletin: true, .. } | Heard { cancel: true, .. } => crew.tell(Word::Stop),
                _ => crew.tell(Word::Evict),
            }
        }
        let receipt = Receipt::read(&posting.receipt);
        std::fs::remove_file(&posting.receipt).ok();
        Ok((receipt, heard))
    }

    /// `None` if SIGTERM comes first.
    async fn unless_evicted<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        if !self.is_leaving {
            tokio::select! {
                done = work => return Some(done),
                _ = self.signals.recv() => self.is_leaving = true,
            }
        }
        None
    }
}
