//! `oarlock models`.

use std::io::{self, Write};
use std::path::PathBuf;

use oarlock_store::{Model, Store};
use oarlock_types::{short_job_id, size};
use serde_json::{Value as Json, json};

use crate::lookup::{Where, local_time, print_json};
use crate::show::abridged;
use crate::{Error, print_error, printable};

const MOST_LAYERS: usize = 40;
/// Of a column. `format!` panics at a width above 65,535.
const WIDEST: usize = 160;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// NAME lists its versions. NAME:VERSION, NAME:TAG and NAME:latest describe one
    model: Option<String>,
    /// Copy its weights, description and code into this directory
    #[arg(long, value_name = "DIR", requires = "model")]
    get: Option<PathBuf>,
    /// Remove that version, or all of that name
    #[arg(long, requires = "model", conflicts_with_all = ["get", "json"])]
    rm: bool,
    /// Print one JSON value
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    place: Where,
}

pub(crate) fn run(args: &Args) -> Result<(), Error> {
    let store = args.place.store()?;
    let (shown, lines) = match (&args.model, &args.get) {
        (Some(query), Some(dir)) => {
            let paths = store.export_model(&store.model(query)?, dir)?;
            (json!(paths), paths.iter().map(|path| path.display().to_string()).collect())
        }
        (Some(query), None) if args.rm => (Json::Null, remove(&store, query)?),
        (Some(query), None) if query.contains(':') => {
            let model = store.model(query)?;
            (model.shown(), describe(&model))
        }
        (name, _) => {
            // One damaged version must not hide the others.
            let models = store.models(&ids(&store, name.as_deref())?);
            let models: Vec<_> = models
                .filter_map(|model| model.inspect_err(|error| print_error(&error.to_string())).ok())
                .collect();
            (models.iter().map(Model::shown).collect(), table(&models))
        }
    };
    if args.json {
        return Ok(print_json(&shown)?);
    }
    Ok(writeln!(io::stdout(), "{}", printable(&lines.join("\n")))?)
}

fn ids(store: &Store, name: Option<&str>) -> Result<Vec<(String, u64)>, Error> {
    let mut ids = store.model_ids()?;
    ids.retain(|(each, _)| name.is_none_or(|name| name == each));
    match name {
        Some(name) if ids.is_empty() => Err(store.no_such_model(name).into()),
        _ => Ok(ids),
    }
}

fn remove(store: &Store, query: &str) -> Result<Vec<String>, Error> {
    let ids = match query.split_once(':') {
        None => ids(store, Some(query))?,
        // By its number, even a damaged one can go.
        Some((name, number))
            if ids(store, Some(name))?.contains(&(name.into(), number.parse().unwrap_or(0))) =>
        {
            vec![(name.into(), number.parse().unwrap_or(0))]
        }
        Some(_) => store.model(query).map(|model| vec![(model.name, model.version)])?,
    };
    let remove = |(name, version): &(String, u64)| {
        store.remove_model(name, *version).map(|()| format!("removed {name}:{version}"))
    };
    Ok(ids.iter().map(remove).collect::<io::Result<_>>()?)
}

fn table(models: &[Model]) -> Vec<String> {
    if models.is_empty() {
        return vec!["No models yet. `oarlock.save_model` saves one.".into()];
    }
    let width = models.iter().map(|model| model.id().len()).fold(5, usize::max).min(WIDEST);
    let row = |[id, saved, parameters, size, run, tags]: [&str; 6]| {
        format!("{id:width$}  {saved:19}  {parameters:>12}  {size:>9}  {run:12}  {tags}")
            .trim_end()
            .to_owned()
    };
    let rows = models.iter().map(|model| {
        row([
            &model.id(),
            &local_time(model.created),
            &model.about["parameters"].to_string(),
            &size::brief(model.weights.size),
            model.lineage.run.as_deref().unwrap_or_default(),
            &model.tags.join(", ").replace('\n', " "),
        ])
    });
    [row(["MODEL", "SAVED", "PARAMETERS", "SIZE", "RUN", "TAGS"])].into_iter().chain(rows).collect()
}

fn text(value: &Json) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Json) -> &[Json] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// `x: float32[1, 784]`, or as much of that as is known.
fn tensors(specs: &Json) -> String {
    let one = |spec: &Json| match spec["shape"].as_array() {
        None => text(&spec["name"]).into(),
        Some(sizes) => {
            let sizes: Vec<_> = sizes.iter().map(|size| size.to_string().replace("null", "?")).collect();
            let named = format!("{}: {}[{}]", text(&spec["name"]), text(&spec["dtype"]), sizes.join(", "));
            named.trim_start_matches(": ").to_owned()
        }
    };
    items(specs).iter().map(one).collect::<Vec<_>>().join(", ")
}

/// Of a saved model, or of one that a job has returned.
pub(crate) fn summary(about: &Json) -> String {
    let (inputs, outputs) = (tensors(&about["signature"]["inputs"]), tensors(&about["signature"]["outputs"]));
    let arrow = if outputs.is_empty() { "" } else { " -> " };
    format!("{}({inputs}){arrow}{outputs}, with {} parameters", text(&about["type"]), about["parameters"])
}

fn describe(model: &Model) -> Vec<String> {
    let lineage = &model.lineage;
    let made_by = lineage.job.as_deref().map(short_job_id).or(lineage.run.as_deref());
    let facts = [
        ("model", model.id()),
        ("is", summary(&model.about)),
        ("saved", local_time(model.created)),
        ("weights", size::brief(model.weights.size)),
        ("tags", model.tags.join(", ")),
        ("metadata", abridged(&model.metadata)),
        ("made by", made_by.into_iter().chain(lineage.task.as_deref()).collect::<Vec<_>>().join(" of ")),
        ("inputs", lineage.inputs.as_ref().map(abridged).unwrap_or_default()),
        ("loaded", lineage.models.join(", ")),
        ("code", Vec::from_iter(lineage.code.keys().cloned()).join(", ")),
    ];
    let facts = facts.into_iter().filter(|(_, fact)| !["", "{}"].contains(&fact.as_str()));
    let mut lines: Vec<_> = facts.map(|(name, fact)| format!("{name:8} {fact}")).collect();
    let layers = items(&model.about["graph"]["layers"]);
    let width = layers
        .iter()
        .take(MOST_LAYERS)
        .map(|layer| text(&layer["name"]).len())
        .fold(5, usize::max)
        .min(WIDEST);
    let row = |[name, kind, parameters, output]: [&str; 4]| {
        format!("{name:width$}  {kind:20}  {parameters:>12}  {output}").trim_end().to_owned()
    };
    lines.extend([String::new(), row(["LAYER", "TYPE", "PARAMETERS", "OUTPUT"])]);
    lines.extend(layers.iter().take(MOST_LAYERS).map(|layer| {
        row([
            text(&layer["name"]),
            text(&layer["type"]),
            &layer["parameters"].to_string(),
            &tensors(&layer["outputs"]),
        ])
    }));
    if layers.len() > MOST_LAYERS {
        lines.push(format!("... and {} more; --json lists them", layers.len() - MOST_LAYERS));
    }
    lines
}
