//! Saved models. A version never changes, so each is read once for the lists.

use std::collections::BTreeMap;

use oarlock_store::{Model, Result};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::Site;
use crate::runs::Target;

#[derive(Default)]
pub(crate) struct Summaries(Mutex<BTreeMap<(String, u64), Json>>);

#[derive(Deserialize)]
pub(crate) struct Everything {}

fn summary(model: &Model) -> Json {
    let Model { name, version, created, tags, about, lineage, weights, .. } = model;
    json!({
        "name": name, "version": version, "created": created, "tags": tags, "bytes": weights.size,
        "type": about["type"], "framework": about["framework"], "parameters": about["parameters"],
        "run": lineage.run, "job": lineage.job, "task": lineage.task, "loaded": lineage.models,
    })
}

impl Site {
    /// By name and version. A damaged one is left out.
    fn summaries(&self, suits: impl Fn(&Json) -> bool) -> Result<Json> {
        let (mut ids, mut known) = (self.store.model_ids()?, self.models.0.lock());
        known.retain(|id, _| ids.binary_search(id).is_ok());
        ids.retain(|id| !known.contains_key(id));
        known.extend(
            self.store
                .models(&ids)
                .flatten()
                .map(|model| ((model.name.clone(), model.version), summary(&model))),
        );
        Ok(known.values().filter(|each| suits(each)).cloned().collect())
    }

    pub(crate) fn models_of(&self, run: &str) -> Result<Json> {
        self.summaries(|model| model["run"] == run)
    }
}

pub(crate) fn list(site: &Site, _: Everything) -> Result<Json> {
    site.summaries(|_| true)
}

pub(crate) fn model(site: &Site, Target { id }: Target) -> Result<Json> {
    let model = site.store.model(&id)?;
    let (mut shown, id) = (model.shown(), json!(model.id()));
    shown["versions"] = site.summaries(|other| other["name"] == model.name)?;
    shown["descendants"] =
        site.summaries(|other| other["loaded"].as_array().is_some_and(|ids| ids.contains(&id)))?;
    Ok(shown)
}
