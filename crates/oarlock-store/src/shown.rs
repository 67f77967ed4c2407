//! A value for people to look at: as plain JSON, with its files and its models' descriptions.

use std::collections::HashMap;
use std::io;

use oarlock_types::{Blob, Value};
use serde::Serialize;
use serde_json::Value as Json;

use crate::Store;
use crate::export::Document;
use crate::plain::{described, index_of, plain};
use crate::values::Data;

const MOST_FILES: usize = 200;

#[derive(Default, Serialize)]
pub struct Shown {
    pub value: Json,
    pub files: Vec<ShownFile>,
    /// Each has the `path` to its place in the value.
    pub models: Vec<Json>,
}

#[derive(Serialize)]
pub struct ShownFile {
    name: String,
    #[serde(flatten)]
    blob: Blob,
}

impl Store {
    /// A `Job` that stands for its result is shown as that, if `results` has it.
    pub fn shown(&self, value: &Value, results: &HashMap<String, Value>) -> io::Result<Shown> {
        let (Document { tree, files, models, .. }, mut shown) = (self.parse(value)?, Shown::default());
        shown.value = plain(tree, "", &mut |path, node| {
            match (node["$"].as_str(), files.get(index_of(&node)), models.get(index_of(&node))) {
                (Some("file" | "dir"), Some(Data::Tree(tree)), _) => {
                    shown.files.extend(tree.files.iter().take(MOST_FILES).map(|file| ShownFile {
                        name: format!("{}/{}", tree.name, file.path).trim_end_matches('/').into(),
                        blob: file.blob.clone(),
                    }));
                }
                (Some("object"), _, Some(Json::Object(model))) => {
                    shown
                        .models
                        .push([("path".into(), path.into())].into_iter().chain(model.clone()).collect());
                }
                (Some("job"), ..) if node.get("result") == Some(&true.into()) => {
                    let result = node.get("text").and_then(|job| results.get(job.as_str()?));
                    if let Some(Ok(inner)) = result.map(|result| self.shown(result, &HashMap::new())) {
                        shown.files.extend(inner.files);
                        return inner.value;
                    }
                }
                _ => {}
            }
            described(node)
        });
        shown.files.truncate(MOST_FILES);
        Ok(shown)
    }
}
