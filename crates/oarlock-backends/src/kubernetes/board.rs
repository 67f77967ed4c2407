//! What this process knows of a namespace's jobs. Three watches cover them all.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use jiff::Timestamp;
use kube::runtime::{WatchStreamExt, watcher};
use oarlock_store::Run;
use oarlock_types::{KubernetesJob, Signal, Standing};
use serde_json::{Value, json};

use super::api::{Api, Kind, runtime};
use super::fate::{self, DEATHS, Death, VERDICT};
use super::manifests::{JOB, OURS};

const WATCHED: [Kind; 3] = [Kind::Job, Kind::Pod, Kind::Event];
/// How long a command waits for the cluster's first word.
const PATIENCE: Duration = Duration::from_secs(5);
/// Past their grace period. A pod whose node is lost stays until an administrator steps in.
const LONGEST_CLEAN_UP: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Objects {
    jobs: BTreeMap<String, Value>,
    pods: BTreeMap<String, Value>,
}

#[derive(Default)]
struct Known {
    /// By the job's name.
    objects: HashMap<String, Objects>,
    /// By the job's name, those that are not in the store yet.
    deaths: HashMap<String, Vec<Death>>,
    /// The pods whose deaths have been seen.
    noted: HashSet<String>,
    /// By an object's name.
    warnings: HashMap<String, String>,
    /// The watches that have listed everything, or have failed to.
    answered: Vec<Kind>,
    /// The Jobs have been listed.
    is_reachable: bool,
}

struct Board {
    api: Api,
    known: Mutex<Known>,
    changed: Condvar,
    began: Instant,
}

fn board(job: &KubernetesJob) -> Option<Arc<Board>> {
    type Boards = HashMap<(String, String), Option<Arc<Board>>>;
    static BOARDS: LazyLock<Mutex<Boards>> = LazyLock::new(Mutex::default);
    let open = || {
        let (known, changed) = Default::default();
        let board = Arc::new(Board { api: Api::of_job(job).ok()?, known, changed, began: Instant::now() });
        for kind in WATCHED {
            runtime().ok()?.spawn(board.clone().watch(kind));
        }
        Some(board)
    };
    let mut boards = BOARDS.lock().unwrap_or_else(PoisonError::into_inner);
    boards.entry((job.server.clone(), job.namespace.clone())).or_insert_with(open).clone()
}

impl Objects {
    fn of(&mut self, kind: Kind) -> &mut BTreeMap<String, Value> {
        if kind == Kind::Job { &mut self.jobs } else { &mut self.pods }
    }
}

impl Known {
    fn learn(&mut self, kind: Kind, mut object: Value, is_gone: bool) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        if kind == Kind::Event {
            let (about, message) = (text(&object["involvedObject"]["name"]), text(&object["message"]));
            let repeats_a_state = message.starts_with("Error: ") || object["reason"] == "FailedScheduling";
            if is_gone {
                self.warnings.remove(&about);
            } else if !repeats_a_state {
                self.warnings.insert(about, format!("{}: {message}", text(&object["reason"])));
            }
            return;
        }
        object["metadata"]["managedFields"].take();
        let (job, name) = (text(&object["metadata"]["labels"][JOB]), text(&object["metadata"]["name"]));
        if let Some(death) =
            Death::of(&object).filter(|_| kind == Kind::Pod && self.noted.insert(name.clone()))
        {
            self.deaths.entry(job.clone()).or_default().push(death);
        }
        let objects = self.objects.entry(job.clone()).or_default();
        match is_gone {
            true => objects.of(kind).remove(&name),
            false => objects.of(kind).insert(name, object),
        };
        if objects.jobs.is_empty() && objects.pods.is_empty() {
            self.objects.remove(&job);
        }
    }

    fn standing(&self, jobs: Vec<&Value>, pods: Vec<&Value>) -> Standing {
        fate::standing(&jobs, &pods, |name| self.warnings.get(name).map(String::as_str), Timestamp::now())
    }
}

impl Board {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A watch that breaks is taken up again, with a new listing if it has missed too much.
    async fn watch(self: Arc<Self>, kind: Kind) {
        let config = match kind {
            Kind::Event => watcher::Config::default().fields("type=Warning"),
            _ => watcher::Config::default().labels(&format!("{}={}", OURS.0, OURS.1)),
        };
        let (mut events, mut listing) =
            (watcher(self.api.of(kind), config).default_backoff().boxed(), Vec::new());
        while let Some(event) = events.next().await {
            let mut known = self.known();
            if matches!(event, Ok(watcher::Event::InitDone) | Err(_)) && !known.answered.contains(&kind) {
                known.answered.push(kind);
            }
            match event {
                Ok(watcher::Event::Init) => listing.clear(),
                Ok(watcher::Event::InitApply(object)) => listing.push(json!(object)),
                Ok(watcher::Event::InitDone) => {
                    known
                        .objects
                        .values_mut()
                        .filter(|_| kind != Kind::Event)
                        .for_each(|it| it.of(kind).clear());
                    listing.drain(..).for_each(|object| known.learn(kind, object, false));
                    known.is_reachable |= kind == Kind::Job;
                }
                Ok(watcher::Event::Apply(object)) => known.learn(kind, json!(object), false),
                Ok(watcher::Event::Delete(object)) => known.learn(kind, json!(object), true),
                Err(_) => {}
            }
            self.changed.notify_all();
        }
    }

    /// Waits for the cluster's first word.
    fn answers(&self) -> bool {
        let is_silent = |known: &mut Known| known.answered.len() < WATCHED.len();
        let waited = self.changed.wait_timeout_while(
            self.known(),
            PATIENCE.saturating_sub(self.began.elapsed()),
            is_silent,
        );
        waited.unwrap_or_else(PoisonError::into_inner).0.is_reachable
    }

    fn standing(&self, name: &str) -> (Standing, Vec<Death>) {
        let mut known = self.known();
        let (deaths, none) = (known.deaths.remove(name).unwrap_or_default(), Objects::default());
        let Objects { jobs, pods } = known.objects.get(name).unwrap_or(&none);
        (known.standing(jobs.values().collect(), pods.values().collect()), deaths)
    }

    /// The watches may lag, each by its own time.
    fn confirmed(&self, name: &str) -> io::Result<Standing> {
        let (jobs, pods) = (self.api.list(Kind::Job, name)?, self.api.list(Kind::Pod, name)?);
        Ok(self.known().standing(jobs.iter().collect(), pods.iter().collect()))
    }
}

/// Whoever sees a pod die or a job fail writes that down: pods may have no right to ask, and objects do not last.
pub(crate) fn standing(run: &Run, job: &KubernetesJob) -> Standing {
    let locker = run.pods(&job.name);
    let stored = || locker.get(VERDICT).ok().flatten();
    let Some(board) = board(job).filter(|board| board.answers()) else {
        return stored().unwrap_or(Standing::Running);
    };
    let (standing, deaths) = board.standing(&job.name);
    for death in deaths {
        locker.create(&format!("{DEATHS}/{}", death.pod), &death).ok();
    }
    if matches!(standing, Standing::Waiting(_) | Standing::Running) {
        return standing;
    }
    // In this order, since a verdict is stored before its Job is deleted.
    let confirmed = board.confirmed(&job.name);
    let standing = stored().or(confirmed.ok()).unwrap_or(Standing::Running);
    // One that cannot get its image would hold its nodes for ever.
    if matches!(standing, Standing::Failed(_))
        && locker.create(VERDICT, &standing).is_ok_and(|is_first| is_first)
    {
        board.api.delete(&job.name).ok();
    }
    standing
}

/// Returns once their pods have stopped. With no way to the cluster, those find the request in the store.
pub(crate) fn withdraw(jobs: &[KubernetesJob], signal: Signal) -> io::Result<()> {
    let reached: Vec<_> = jobs
        .iter()
        .filter_map(|job| Some((board(job).filter(|board| board.answers())?, &job.name)))
        .collect();
    for (board, name) in &reached {
        board.api.delete(name)?;
        if signal == Signal::INT {
            board.api.kill_pods(name)?;
        }
    }
    let began = Instant::now();
    for (board, name) in reached {
        let mut pause = Duration::from_millis(50);
        while let Some(pod) = board.api.list(Kind::Pod, name)?.first() {
            let grace = Duration::from_secs(
                pod["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or_default(),
            );
            if began.elapsed() > grace + LONGEST_CLEAN_UP {
                return Err(io::Error::other(format!(
                    "Kubernetes is still stopping pod {}",
                    pod["metadata"]["name"]
                )));
            }
            std::thread::sleep(pause);
            pause = (pause * 3 / 2).min(Duration::from_secs(1));
        }
    }
    Ok(())
}
