//! One run or job. The runs that were looked at last stay open, so that a poll reads only what is new.

use std::collections::VecDeque;
use std::sync::Arc;

use oarlock_store::metrics::Metrics;
use oarlock_store::{Error, JobView, Result, Run, RunReader, RunView};
use oarlock_types::Value;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::{Site, graph};

const MOST_OPEN: usize = 16;
const MOST_SAVES: usize = 400;

pub(crate) struct OpenRun {
    pub(crate) run: Run,
    reader: Mutex<RunReader>,
    pub(crate) metrics: Mutex<Metrics>,
}

#[derive(Default)]
pub(crate) struct OpenRuns(Mutex<VecDeque<Arc<OpenRun>>>);

/// `id` is a run's or a job's, as for `oarlock show`.
#[derive(Deserialize)]
pub(crate) struct Target {
    pub(crate) id: String,
}

impl Site {
    pub(crate) fn open(&self, query: &str) -> Result<Arc<OpenRun>> {
        let take = |id: &str| {
            let mut open = self.open_runs.0.lock();
            open.iter().position(|each| each.run.id.id == id).and_then(|place| open.remove(place))
        };
        let found = match take(oarlock_types::split_job_id(query).0) {
            Some(found) => found,
            None => {
                let run = self.store.find(query)?;
                take(&run.id.id).unwrap_or_else(|| {
                    let (reader, metrics) = (RunReader::new(run.clone()).into(), Metrics::new(&run).into());
                    Arc::new(OpenRun { run, reader, metrics })
                })
            }
        };
        let mut open = self.open_runs.0.lock();
        open.push_front(found.clone());
        open.truncate(MOST_OPEN);
        Ok(found)
    }
}

impl OpenRun {
    /// Narrowed to the job that `query` names, with whether it names one.
    pub(crate) fn view(&self, query: &str) -> Result<(RunView, bool)> {
        if !self.run.exists()? {
            let place = self.run.store.location.place.clone();
            return Err(Error::NoSuchRun { query: query.into(), place, hint: "" });
        }
        let mut view = self.reader.lock().read()?;
        let job = view.narrow_by(query)?;
        Ok((view, job.is_some()))
    }
}

fn row(job: &JobView) -> Json {
    json!({
        "id": job.id,
        "task": job.task,
        "status": job.status,
        "cached": job.cached,
        "attempts": job.attempts.len(),
        "started": job.attempts.first().map(|first| first.started),
        "ended": job.attempts.last().and_then(|last| last.ended),
        "remark": job.failure.as_ref().map(|failure| &failure.message).or(job.waiting.as_ref()).or(job.miss.first()),
        "metrics": job.metrics,
    })
}

pub(crate) fn run(site: &Site, Target { id }: Target) -> Result<Json> {
    let open = site.open(&id)?;
    let (mut view, is_job) = open.view(&id)?;
    // The request for its curves reports damaged metrics.
    view.add_metrics(&mut open.metrics.lock()).ok();
    let shown = |value: &Option<Value>| {
        let shown = value.as_ref().map(|value| site.store.shown(value, &view.input_results));
        shown
            .map(|shown| shown.map_or_else(|error| json!({"error": error.to_string()}), |shown| json!(shown)))
    };
    let (mut inputs, result) = (shown(&view.beginning.inputs), shown(&view.value));
    if let Some(given) =
        inputs.as_mut().and_then(|inputs| inputs.get_mut("value")?.as_object_mut()).filter(|_| !is_job)
    {
        let mut defaults =
            view.beginning.origin.as_ref().map(|origin| origin.defaults.clone()).unwrap_or_default();
        defaults.retain(|flag, _| flag.split('.').next().is_some_and(|name| !given.contains_key(name)));
        given.append(&mut defaults);
    }
    let (jobs, models) = (std::mem::take(&mut view.jobs), site.models_of(&view.run)?);
    let mut answer = json!(view);
    (answer["inputs"], answer["result"], answer["models"]) = (json!(inputs), json!(result), models);
    answer["is_one_job"] = json!(view.beginning.is_job && jobs.len() == 1 && !is_job);
    match jobs.first().filter(|_| is_job || (view.beginning.is_job && jobs.len() == 1)) {
        Some(job) => {
            let saves: Vec<_> = job.takes.iter().flat_map(|take| &take.saves).collect();
            answer["saves"] = json!(Vec::from_iter(saves.iter().rev().step_by(saves.len() / MOST_SAVES + 1)));
            answer["job"] = json!(job);
        }
        None => answer["graph"] = json!(graph::of(&jobs)),
    }
    answer["jobs"] = jobs.iter().map(row).collect();
    Ok(answer)
}
