//! Named models. Each version is one record, created if absent, and a removed one leaves an empty record.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use oarlock_types::{Blob, Uses, Value};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::export::refuse_existing;
use crate::threads::side_by_side;
use crate::{Error, Owner, Result, Store};

const MODELS: &str = "models";
const LONGEST_NAME: usize = 128;
/// How far back a rank looks for the version that a peer has made.
const PEERS_WITHIN: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct Model {
    pub name: String,
    #[serde(default)]
    pub version: u64,
    #[serde(default)]
    pub created: Timestamp,
    pub tags: Vec<String>,
    pub metadata: Json,
    /// As `oarlock._models` describes it: its parameter count, signature and graph.
    pub about: Json,
    pub lineage: Lineage,
    /// A safetensors file, which is also one of the value's blobs.
    pub weights: Blob,
    /// The object that `load_model` returns.
    pub value: Value,
    /// The same for a gang's ranks that save one model together.
    pub peer_mark: Option<String>,
    /// The same for a job's saves that are alike in all.
    pub repeat_mark: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Lineage {
    pub run: Option<String>,
    pub job: Option<String>,
    #[serde(default)]
    pub task: Option<String>,
    /// As `show` describes them. They are copied, so that they outlast the run.
    #[serde(default)]
    pub inputs: Option<Json>,
    /// The versions that had been loaded, as `NAME:VERSION`.
    pub models: Vec<String>,
    /// The source files, by path.
    pub code: BTreeMap<String, Blob>,
}

impl Model {
    /// The stamp of one that was asked for in vain.
    pub const ABSENT: &str = "absent";

    pub fn id(&self) -> String {
        format!("{}:{}", self.name, self.version)
    }

    /// What a cached result that has loaded it depends on.
    pub fn stamp(&self) -> &str {
        &self.value.digest
    }

    /// As `oarlock models --json` prints it.
    pub fn shown(&self) -> Json {
        let Self { name, version, created, tags, metadata, about, lineage, weights, .. } = self;
        let mut shown = serde_json::json!({
            "name": name, "version": version, "created": created, "tags": tags, "metadata": metadata,
            "weights": weights, "lineage": lineage,
        });
        about.as_object().into_iter().flatten().for_each(|(field, value)| shown[field] = value.clone());
        shown
    }
}

fn check_word(what: &str, word: &str) -> Result<()> {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if is_plain && word.len() <= LONGEST_NAME && word.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return Ok(());
    }
    Err(Error::Model(format!(
        "{word:?} cannot be a model's {what}: use up to {LONGEST_NAME} letters, digits, dots, hyphens and underscores, beginning with a letter or a digit"
    )))
}

/// Whether a version could be saved under this name, and found by these tags.
pub fn check_labels(name: &str, tags: &[String]) -> Result<()> {
    check_word("name", name)?;
    match tags.iter().find(|tag| tag.is_empty() || *tag == "latest" || tag.parse::<u64>().is_ok()) {
        Some(tag) => {
            Err(Error::Model(format!("{tag:?} cannot be a tag, since {name}:{tag} means something else")))
        }
        None => Ok(()),
    }
}

fn key(name: &str, version: u64) -> String {
    format!("{MODELS}/{name}/{version}")
}

impl Store {
    /// The versions below `prefix` by name and number, with whether each is still there.
    fn records(&self, prefix: &str) -> io::Result<BTreeMap<(String, u64), bool>> {
        let parse = |listed: crate::objects::Listed| {
            let (name, version) = listed.name.split_once('/').unwrap_or(("", &listed.name));
            Some(((name.into(), version.parse().ok()?), listed.size > 0))
        };
        Ok(self.objects.list(prefix)?.into_iter().filter_map(parse).collect())
    }

    /// Each version's name and number, in order.
    pub fn model_ids(&self) -> Result<Vec<(String, u64)>> {
        Ok(self.records(MODELS)?.into_iter().filter(|(_, is_there)| *is_there).map(|(id, _)| id).collect())
    }

    fn record(&self, name: &str, version: u64) -> Result<Option<Model>> {
        let file = key(name, version);
        let bytes = self.objects.get(&file)?.filter(|bytes| !bytes.is_empty());
        let parsed = bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose();
        parsed.map_err(|error| Error::Damaged { file, place: format!("byte {}", error.column()) })
    }

    pub fn models(&self, ids: &[(String, u64)]) -> impl Iterator<Item = Result<Model>> + use<> {
        let read = side_by_side(self.objects.width(), ids, |(name, version)| self.record(name, *version));
        read.into_iter().filter_map(Result::transpose)
    }

    /// Newest first, with the highest number that was ever given.
    fn versions<'a>(&'a self, name: &'a str) -> Result<(impl Iterator<Item = Result<Model>> + 'a, u64)> {
        check_word("name", name)?;
        let records = self.records(&format!("{MODELS}/{name}"))?;
        let highest = records.keys().next_back().map_or(0, |(_, version)| *version);
        let numbers = records.into_iter().rev().filter(|(_, is_there)| *is_there);
        Ok((numbers.filter_map(move |((_, version), _)| self.record(name, version).transpose()), highest))
    }

    /// `query` is a name, alone or with a colon and a version, a tag or `latest`.
    pub fn find_model(&self, query: &str) -> Result<Option<Model>> {
        let (name, which) = query.split_once(':').unwrap_or((query, "latest"));
        if let Ok(version) = which.parse() {
            return check_word("name", name).and_then(|()| self.record(name, version));
        }
        let suits = |model: &Model| which == "latest" || model.tags.iter().any(|tag| tag == which);
        self.versions(name)?.0.find(|model| model.as_ref().map_or(true, suits)).transpose()
    }

    pub fn model(&self, query: &str) -> Result<Model> {
        self.find_model(query)?.ok_or_else(|| self.no_such_model(query))
    }

    pub fn no_such_model(&self, query: &str) -> Error {
        let place = &self.location.place;
        Error::Model(format!("there is no model {query} in {place}; `oarlock models` lists those that are"))
    }

    /// Its blobs are on this machine, pinned by `owner`. Returns it with its number, or the version that it repeats.
    pub fn save_model(&self, owner: &Owner, model: Model) -> Result<Model> {
        check_labels(&model.name, &model.tags)?;
        let code: Vec<_> = model.lineage.code.values().cloned().collect();
        self.publish(owner, &model.value)?;
        self.publish_blobs(owner, &code)?;
        self.sync(&model.value)?;
        self.sync_blobs(&code)?;
        self.add_version(model)
    }

    fn add_version(&self, model: Model) -> Result<Model> {
        let is_peer_s = |other: &Model| model.peer_mark.is_some() && other.peer_mark == model.peer_mark;
        let is_repeated =
            |other: &Model| model.repeat_mark.is_some() && other.repeat_mark == model.repeat_mark;
        let (versions, highest) = self.versions(&model.name)?;
        let recent = versions.take(if model.peer_mark.is_some() { PEERS_WITHIN } else { 1 }).enumerate();
        let mut recent = recent.filter_map(|(age, other)| Some((age, other.ok()?)));
        // To repeat an older version is to make it the newest again.
        if let Some((_, same)) =
            recent.find(|(age, other)| is_peer_s(other) || (*age == 0 && is_repeated(other)))
        {
            return Ok(same);
        }
        let mut new = Model { version: highest, created: Timestamp::now(), ..model.clone() };
        loop {
            new.version += 1;
            if self
                .objects
                .create(&key(&new.name, new.version), &serde_json::to_vec(&new).map_err(io::Error::from)?)?
            {
                return Ok(new);
            }
            if let Some(same) = self.record(&new.name, new.version)?.filter(is_peer_s) {
                return Ok(same);
            }
        }
    }

    /// Its blobs go with the next `gc`. Its number is never given again.
    pub fn remove_model(&self, name: &str, version: u64) -> io::Result<()> {
        self.objects.put(&key(name, version), b"")
    }

    /// Those of the versions that are not in `known`, which it adds them to.
    pub(crate) fn model_blobs(&self, known: &mut HashSet<String>) -> Result<Vec<Blob>> {
        let mut ids = self.model_ids()?;
        ids.retain(|(name, version)| known.insert(key(name, *version)));
        let mut blobs = Vec::new();
        for model in self.models(&ids) {
            let Model { value, weights, lineage, .. } = model?;
            match self.contents(&value) {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
                contents => blobs.extend(contents?.blobs(&value)),
            }
            blobs.extend(lineage.code.into_values().chain([weights]));
        }
        Ok(blobs)
    }

    /// How the models that a job loaded differ today, in words. A version whose job `comes_later` is no change.
    pub fn changed_models(&self, comes_later: &dyn Fn(&str) -> bool, uses: &Uses) -> Result<Vec<String>> {
        let mut changes = Vec::new();
        for (query, then) in &uses.models {
            match self.find_model(query)? {
                Some(now) if now.stamp() == then || now.lineage.job.as_deref().is_some_and(comes_later) => {}
                Some(now) => changes.push(format!("model {query} changed, and is now {}", now.id())),
                None if then == Model::ABSENT => {}
                None => changes.push(format!("model {query} was removed")),
            }
        }
        for id in uses.saved.keys() {
            if self.find_model(id)?.is_none() {
                changes.push(format!("model {id}, which it saved, was removed"));
            }
        }
        Ok(changes)
    }

    /// For a cache hit. As if its job had run again, what that saved last under each name and tag becomes the newest.
    pub fn renew_models(&self, owner: &Owner, uses: &Uses) -> Result<()> {
        let mut saved = uses.saved.keys().map(|id| self.model(id)).collect::<Result<Vec<_>>>()?;
        saved.sort_by_key(|model| model.version);
        let queries = saved.iter().flat_map(|model| {
            let tags = model.tags.iter().map(String::as_str).chain(["latest"]);
            tags.map(move |tag| (format!("{}:{tag}", model.name), model))
        });
        let last = BTreeMap::from_iter(queries);
        let mut stale = HashSet::new();
        for (query, model) in &last {
            stale.extend((self.model(query)?.stamp() != model.stamp()).then_some(&model.name));
        }
        let is_last = |model: &Model| last.values().any(|each| std::ptr::eq(*each, model));
        for model in saved.iter().filter(|model| stale.contains(&model.name) && is_last(model)) {
            self.retrieve(owner, &model.value)?;
            self.add_version(Model { peer_mark: None, repeat_mark: None, ..model.clone() })?;
        }
        Ok(())
    }

    /// Writes its weights, its description and its code into `dir`, and returns what it wrote. It replaces nothing.
    pub fn export_model(&self, model: &Model, dir: &Path) -> Result<Vec<PathBuf>> {
        let paths = ["model.safetensors", "model.json", "code"].map(|name| dir.join(name));
        refuse_existing(&paths)?;
        let code = model.lineage.code.iter().map(|(path, blob)| {
            let inside =
                Path::new(path).components().filter(|part| matches!(part, std::path::Component::Normal(_)));
            (paths[2].join(inside.collect::<PathBuf>()), blob)
        });
        for (path, blob) in code.chain([(paths[0].clone(), &model.weights)]) {
            let mut stored = self.kept(blob)?;
            fs_err::create_dir_all(path.parent().unwrap_or(dir))?;
            io::copy(stored.file_mut(), fs_err::File::create_new(path)?.file_mut())?;
        }
        fs_err::write(&paths[1], format!("{:#}\n", model.shown()))?;
        Ok(paths.into_iter().filter(|path| path.exists()).collect())
    }
}
