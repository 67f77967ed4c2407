//! Models and metrics, for the SDK.

use std::rc::Rc;

use oarlock_os::off_loop;
use oarlock_store::metrics::{Metrics, Ranks};
use oarlock_store::{Model, Owner};
use serde_json::{Value as Json, json};
use tokio::time::Instant;

use super::Driver;
use super::requests::refuse;
use crate::Error;
use crate::watcher::Snapshot;

impl Driver {
    /// With all the calls that this driver has had. `id` is a run's or a job's.
    async fn snapshot(&self, id: &str) -> Result<Rc<Snapshot>, Error> {
        if let Some(run) = self.run(oarlock_types::split_job_id(id).0) {
            run.calls_stored(u64::MAX).await;
        }
        self.watcher(id).await?.read(Instant::now()).await
    }

    pub(super) async fn save_model(&self, owner: String, mut model: Model) -> Result<Json, Error> {
        let (mut inputs, mut results) = (None, Default::default());
        // A run that cannot be read is no reason to lose a model.
        if let Some(run) = &model.lineage.run
            && let Ok(snapshot) = self.snapshot(run).await
        {
            let (view, job) = (&snapshot.view, model.lineage.job.as_ref().and_then(|job| snapshot.job(job)));
            model.lineage.task = Some(job.map_or(&view.name, |job| &job.task).clone());
            inputs = job.map_or(view.beginning.inputs.clone(), |job| job.takes.last()?.inputs.clone());
            results = job.map(|job| view.results_for(&job.id)).unwrap_or_default();
        }
        let store = self.store.clone();
        let saved = off_loop(move || {
            model.lineage.inputs = inputs.and_then(|inputs| Some(store.shown(&inputs, &results).ok()?.value));
            store.save_model(&Owner(owner), model)
        });
        Ok(saved.await.map(|saved| json!({"id": saved.id(), "stamp": saved.stamp()}))?)
    }

    /// Brings it to this machine.
    pub(super) async fn load_model(&self, owner: String, query: String) -> Result<Json, Error> {
        let store = self.store.clone();
        off_loop(move || {
            let Some(model) = store.find_model(&query)? else {
                return Ok(json!({"stamp": Model::ABSENT, "error": store.no_such_model(&query).to_string()}));
            };
            let retrieved = store.retrieve(&Owner(owner), &model.value);
            retrieved.or_else(|error| refuse(format!("model {} cannot be had: {error}", model.id())))?;
            Ok(json!({"id": model.id(), "stamp": model.stamp(), "value": model.value}))
        })
        .await
    }

    pub(super) async fn metrics(&self, job: &str, rank: Option<u32>, system: bool) -> Result<Json, Error> {
        let jobs = Vec::from_iter(self.snapshot(job).await?.job(job).cloned());
        let mut metrics = Metrics::new(&self.watcher(job).await?.run);
        off_loop(move || {
            metrics.read(&jobs, system)?;
            let ranks = rank.map_or(Ranks::Lowest, Ranks::Only);
            Ok(jobs
                .iter()
                .flat_map(|job| metrics.curves(job, |_| true, ranks))
                .map(|curve| curve.columns())
                .collect())
        })
        .await
    }
}
