//! What this process knows of a namespace's jobs. Three watches cover them all.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use jiff::Timestamp;
use kube::runtime::{WatchStreamExt, watcher};
use oarlock_types::{KubernetesJob, Standing};
use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};

use super::api::{Api, Kind, runtime};
use super::fate::{self, Death};
use super::manifests::{JOB, OURS};

const WATCHED: [Kind; 3] = [Kind::Job, Kind::Pod, Kind::Event];
/// How long a command waits for the cluster's first word.
const PATIENCE: Duration = Duration::from_secs(5);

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

pub(super) struct Board {
    pub(super) api: Api,
    known: Mutex<Known>,
    changed: Condvar,
    began: Instant,
}

/// `None` if the job's cluster cannot be asked.
pub(super) fn board(job: &KubernetesJob) -> Option<Arc<Board>> {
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
    let mut boards = BOARDS.lock();
    let board = boards.entry((job.server.clone(), job.namespace.clone())).or_insert_with(open).clone();
    drop(boards);
    board.filter(|board| board.answers())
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

    fn standing(&self, jobs: Vec<&Value>, pods: Vec<&Value>, has_begun: bool) -> Standing {
        fate::standing(
            &jobs,
            &pods,
            |name| self.warnings.get(name).map(String::as_str),
            Timestamp::now(),
            has_begun,
        )
    }
}

impl Board {
    /// A watch that breaks is taken up again, with a new listing if it has missed too much.
    async fn watch(self: Arc<Self>, kind: Kind) {
        let config = match kind {
            Kind::Event => watcher::Config::default().fields("type=Warning"),
            _ => watcher::Config::default().labels(&format!("{}={}", OURS.0, OURS.1)),
        };
        let (mut events, mut listing) =
            (watcher(self.api.of(kind), config).default_backoff().boxed(), Vec::new());
        while let Some(event) = events.next().await {
            let mut known = self.known.lock();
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
        let mut known = self.known.lock();
        self.changed.wait_while_for(&mut known, is_silent, PATIENCE.saturating_sub(self.began.elapsed()));
        known.is_reachable
    }

    /// At its worst, and with the deaths that are new.
    pub(super) fn standing(&self, name: &str) -> (Standing, Vec<Death>) {
        let mut known = self.known.lock();
        let (deaths, none) = (known.deaths.remove(name).unwrap_or_default(), Objects::default());
        let Objects { jobs, pods } = known.objects.get(name).unwrap_or(&none);
        (known.standing(jobs.values().collect(), pods.values().collect(), false), deaths)
    }

    /// The watches may lag, each by its own time.
    pub(super) fn confirmed(&self, name: &str, has_begun: bool) -> io::Result<Standing> {
        let (jobs, pods) = (self.api.list(Kind::Job, name)?, self.api.list(Kind::Pod, name)?);
        Ok(self.known.lock().standing(jobs.iter().collect(), pods.iter().collect(), has_begun))
    }
}
