//! Answers the SDK's requests.

use std::io;
use std::rc::Rc;

use futures_util::future::{OptionFuture, join_all};
use oarlock_os::off_loop;
use oarlock_store::Owner;
use oarlock_types::{Signal, Value, split_job_id};
use serde_json::{Value as Json, json};

use super::job::JobState;
use super::protocol::{End, Request};
use super::run::RunState;
use super::{Driver, own_output};
use crate::Error;
use crate::cluster::kubernetes::Submitter;
use crate::display::Shown;
use crate::steward::is_cancelled;
use crate::watcher::Watcher;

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
                let closing = run.closing().await;
                let shown: Vec<_> = run.jobs.borrow().values().flat_map(|job| job.shown.take()).collect();
                join_all(shown.into_iter().map(Shown::wait)).await;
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

    /// This driver has nothing more to do for it.
    pub(super) fn forget(&self, run: &Rc<RunState>) {
        self.runs.send_modify(|runs| runs.retain(|other| !Rc::ptr_eq(other, run)));
    }

    /// Sends a value that was made on this machine to a store on S3.
    pub(super) async fn publish(&self, owner: &str, value: &Value) -> io::Result<()> {
        let (store, owner, value) = (self.store.clone(), Owner(owner.into()), value.clone());
        off_loop(move || store.publish(&owner, &value)).await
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
}
