//! Answers the SDK's requests.

use std::rc::Rc;

use futures_util::future::OptionFuture;
use oarlock_os::off_loop;
use oarlock_store::Owner;
use oarlock_types::{Signal, split_job_id};
use serde_json::{Value as Json, json};

use super::job::{self, JobState, Submission};
use super::protocol::{Arguments, Definition, End, Kind, Request, Scope};
use super::run::RunState;
use super::{Driver, own_output};
use crate::Error;
use crate::cluster::kubernetes::Submitter;
use crate::steward::is_cancelled;
use crate::watcher::Watcher;

const MOST_JOBS: usize = 200_000;
const DEEPEST: u32 = 32;
const MOST_WATCHERS: usize = 64;

pub(super) fn refuse<T>(message: String) -> Result<T, Error> {
    Err(Error::Refused(message))
}

impl Driver {
    pub(super) async fn answer(self: &Rc<Self>, request: Request, is_caller: bool) -> Result<Json, Error> {
        let store = self.store.clone();
        Ok(match request {
            Request::Inspect { run } => self.inspect(run).await?,
            Request::Begin(begin) => {
                let id = begin.run.clone();
                let generation = self.begin(*begin).await?;
                if let Some((run, pipe)) = self.run(&id).zip(self.own_output.take()) {
                    own_output::store(pipe, &run.watcher.run);
                    // Whoever is given the id must find the run.
                    run.calls_stored(u64::MAX).await;
                }
                json!(generation)
            }
            Request::Submit { scope, task, calls } => json!(self.submit(scope, *task, calls).await?),
            Request::Wait { jobs, waiter, values } => json!(
                self.wait(&jobs, waiter.as_deref(), values, is_caller)
                    .await?
                    .iter()
                    .map(Rc::as_ref)
                    .collect::<Vec<_>>()
            ),
            Request::Status { job, waiter } => json!(self.status(job, waiter).await?),
            Request::Flush { job } => {
                if let Some((run, _)) = self.job(&job) {
                    run.calls_stored(u64::MAX).await;
                }
                Json::Null
            }
            Request::Settle {} => json!(self.settle().await),
            Request::Defer { run, image, images, env } => json!(self.defer(&run, image, images, env).await?),
            Request::Examine {} => {
                json!(OptionFuture::from(self.kubernetes().map(|it| it.examine(&store))).await)
            }
            Request::Rights {} => {
                json!(OptionFuture::from(self.kubernetes().map(|it| it.rights())).await.and_then(Result::err))
            }
            Request::Export { run, values, images } => self.export(run, values, images).await?,
            Request::Fetch { owner, value, source, into } => {
                json!(self.fetch(owner, value, source, into).await?)
            }
            Request::Find { query } => json!(self.find(&query).await?),
            Request::Cancel { jobs, signal } => json!(self.cancel(&jobs, signal).await?),
            Request::Delete { job } => json!(self.delete(job).await?),
            Request::End { run, how, wait } => {
                let Some(run) = self.run(&run) else { return Ok(Json::Null) };
                // `oarlock cancel` takes a cluster's jobs away itself, and their caller may hear of that first.
                let is_cancelled = self.cluster.is_some()
                    && matches!(how, End::Raised(_))
                    && is_cancelled(&run.watcher.run, run.generation, "").await;
                self.end(&run, if is_cancelled { End::Interrupted(Signal::TERM) } else { how });
                if !wait {
                    run.calls_stored(u64::MAX).await;
                    return Ok(Json::Null);
                }
                let closing = run
                    .closed
                    .subscribe()
                    .wait_for(Option::is_some)
                    .await
                    .ok()
                    .and_then(|closing| closing.clone());
                let shown: Vec<_> = run.jobs.borrow().values().flat_map(|job| job.shown.take()).collect();
                futures_util::future::join_all(shown.into_iter().map(|shown| shown.wait())).await;
                json!(closing)
            }
            Request::View { run } => {
                let mut view = off_loop(move || store.find(&run)?.view()).await?;
                let store = self.store.clone();
                json!(off_loop(move || (view.describe(&store), view).1).await)
            }
            Request::SaveModel { owner, model } => self.save_model(owner, *model).await?,
            Request::LoadModel { owner, query } => self.load_model(owner, query).await?,
            Request::Metrics { job, rank, system } => self.metrics(&job, rank, system).await?,
            Request::Stamp { location, is_dir } => {
                json!(off_loop(move || store.stamp(&location, is_dir)).await?)
            }
            Request::Import { owner, url, is_dir } => {
                json!(off_loop(move || store.import(&Owner(owner), &url, is_dir)).await?)
            }
        })
    }

    pub(super) fn kubernetes(&self) -> Option<&Rc<Submitter>> {
        self.cluster.as_ref()?.kubernetes()
    }

    pub(super) fn run(&self, id: &str) -> Option<Rc<RunState>> {
        self.runs.borrow().iter().rfind(|run| run.id() == id).cloned()
    }

    pub(super) fn job(&self, id: &str) -> Option<(Rc<RunState>, Rc<JobState>)> {
        let runs = self.runs.borrow();
        let mut runs = runs.iter().rev().filter(|run| run.id() == split_job_id(id).0);
        runs.find_map(|run| Some((run.clone(), run.jobs.borrow().get(id)?.clone())))
    }

    /// `id` is a run's or a job's whole id.
    pub(super) async fn watcher(&self, id: &str) -> Result<Rc<Watcher>, Error> {
        let id = split_job_id(id).0;
        if let Some(watcher) = self.watchers.borrow().get(id) {
            return Ok(watcher.clone());
        }
        let (store, query) = (self.store.clone(), id.to_owned());
        let watcher = Rc::new(Watcher::new(off_loop(move || store.find(&query)).await?));
        let mut watchers = self.watchers.borrow_mut();
        if watchers.len() >= MOST_WATCHERS {
            watchers.clear();
        }
        Ok(watchers.entry(watcher.run.id.id.clone()).or_insert(watcher).clone())
    }

    async fn inspect(&self, query: String) -> Result<Json, Error> {
        let store = self.store.clone();
        off_loop(move || {
            let view = store.find(&query)?.view()?;
            let Some((origin, inputs)) = view.beginning.origin.zip(view.beginning.inputs) else {
                return refuse(format!("run {} is a launched script; launch it again", view.run));
            };
            store
                .retrieve(&Owner(view.run.clone()), &inputs)
                .or_else(|error| refuse(format!("the run's inputs are lost: {error}")))?;
            Ok(json!({"run": view.run, "name": view.name, "origin": origin, "inputs": inputs}))
        })
        .await
    }

    /// The image of the task's pods, which becomes a part of its key. Empty unless it runs in pods.
    async fn image(&self, run: &str, task: &mut Definition) -> Result<String, Error> {
        let Some(submitter) = self.kubernetes() else { return Ok(String::new()) };
        let may_build = self.run(run).is_none_or(|run| !run.is_dry() || run.export.is_some());
        let name = submitter.image(run, task.image.take(), task.cache, may_build).await?;
        // A tag may stand for other libraries tomorrow.
        task.cache &= name.contains('@');
        let mounted = self.cluster.as_ref().and_then(|cluster| cluster.venue.mounted_environment());
        if let Some(unseen) = mounted.filter(|prefix| task.cache && !prefix.exists()) {
            task.cache = false;
            self.live.say(format!(
                "{} is not cached, since a change in {} cannot be seen from here",
                task.name,
                unseen.display()
            ));
        }
        task.parts.insert("image".into(), name.rsplit('@').next().unwrap_or_default().into());
        Ok(name)
    }

    async fn submit(
        self: &Rc<Self>,
        scope: Scope,
        mut task: Definition,
        calls: Vec<Arguments>,
    ) -> Result<(), Error> {
        let image = self.image(&scope.run, &mut task).await;
        let image = image.or_else(|error| refuse(format!("{} cannot run: {error}", task.name)))?;
        let is_it = |run: &Rc<RunState>| run.id() == scope.run && run.generation == scope.generation;
        let mut run = self.open_runs().into_iter().find(is_it);
        if run.is_none() && scope.parent.is_some() {
            // The rank has lost the driver that started it, and has started this one.
            let stored = self.watcher(&scope.run).await?.run.clone();
            run = self.open_runs().into_iter().find(is_it).or_else(|| {
                let run = Rc::new(RunState::new(stored, scope.generation, Kind::Borrowed, false));
                self.open(&run);
                Some(run)
            });
        }
        let Some(run) = run else { return refuse(format!("run {} has ended", scope.run)) };
        if run.jobs.borrow().len() + calls.len() > MOST_JOBS {
            return refuse(format!("a run can have {MOST_JOBS} jobs; give each job more of the work"));
        }
        if scope.depth >= DEEPEST {
            return refuse(format!("tasks can submit tasks {DEEPEST} deep, and {} goes deeper", task.name));
        }
        let venue = self.cluster.as_ref().map(|cluster| &cluster.venue);
        let mut fitted = super::fit::Fitted::new(&task, &self.machine, venue)
            .or_else(|error| refuse(format!("{} cannot run: {error}", task.name)))?;
        fitted.needs.image = image;
        if fitted.lacks_gpus && self.told.borrow_mut().insert(task.name.clone()) {
            self.live.say(format!(
                "this machine lacks the GPUs that {} asks for, so it runs on the CPU",
                task.name
            ));
        }
        let held = venue.and_then(|venue| Some(venue.allocation()?.cpus_for(&fitted.needs)));
        if let Some((asked, held)) = fitted.needs.cpus.zip(held).filter(|(asked, held)| asked > held)
            && self.told.borrow_mut().insert(task.name.clone())
        {
            self.live.say(format!(
                "{} asks for {asked} CPUs on a node, and gets the {held} that this allocation has",
                task.name
            ));
        }
        task.setting.leading_path = venue.map(|venue| {
            let is_callers = |entry: &&std::path::PathBuf| {
                venue.has_own_python() && entry.to_string_lossy().contains("/lib/python3")
            };
            task.setting.path.iter().filter(|entry| !is_callers(entry)).cloned().collect()
        });
        task.setting.libraries = (!self.address.in_pods).then(|| oarlock_store::uses::stamp(&task.setting));
        let submission = Rc::new(Submission { scope, task, fitted });
        for call in calls {
            if !run.jobs.borrow().contains_key(&call.job) {
                job::submit(self, &run, &submission, call);
            }
        }
        Ok(())
    }
}
