//! Models and metrics, for the SDK. All of it blocks.

use oarlock_store::metrics::{Metrics, Ranks, is_system};
use oarlock_store::{Model, Owner, Run, Store};
use serde_json::{Value as Json, json};

use crate::Error;

pub(super) fn save_model(store: &Store, owner: String, mut model: Model) -> Result<Json, Error> {
    let lineage = &mut model.lineage;
    if let Some(mut view) =
        lineage.run.as_ref().and_then(|run| store.find(run).and_then(|run| run.view()).ok())
    {
        lineage.job.iter().for_each(|job| view.narrow(job));
        let job = view.jobs.first().filter(|_| lineage.job.is_some());
        lineage.task = Some(job.map_or(&view.name, |job| &job.task).clone());
        lineage.inputs = view
            .beginning
            .inputs
            .and_then(|inputs| Some(store.shown(&inputs, &view.input_results).ok()?.value));
    }
    let saved = store.save_model(&Owner(owner), model)?;
    Ok(json!({"id": saved.id(), "stamp": saved.stamp()}))
}

/// Brings it to this machine.
pub(super) fn load_model(store: &Store, owner: String, query: &str) -> Result<Json, Error> {
    let Some(model) = store.find_model(query)? else {
        return Ok(json!({"stamp": Model::ABSENT, "error": store.no_such_model(query).to_string()}));
    };
    let retrieved = store.retrieve(&Owner(owner), &model.value);
    retrieved.map_err(|error| Error::Refused(format!("model {} cannot be had: {error}", model.id())))?;
    Ok(json!({"id": model.id(), "stamp": model.stamp(), "value": model.value}))
}

pub(super) fn metrics(run: &Run, job: &str, rank: Option<u32>, system: bool) -> Result<Json, Error> {
    let (mut view, mut metrics) = (run.view()?, Metrics::new(run));
    view.narrow(job);
    metrics.read(&view.jobs)?;
    let ranks = rank.map_or(Ranks::Lowest, Ranks::Only);
    let curves =
        view.jobs.iter().flat_map(|job| metrics.curves(job, |name| system || !is_system(name), ranks));
    Ok(curves.map(|curve| curve.columns()).collect())
}
