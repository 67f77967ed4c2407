//! Inputs and results as the engine sees them. Only Python looks inside. `docs/store.md` has the format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Bytes in the store, named by their BLAKE3 hash.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Blob {
    pub hash: String,
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Value {
    /// The same for equal values, however they were pickled.
    pub digest: String,
    pub document: Document,
}

/// JSON that describes a value and names its blobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Document {
    Text(String),
    Blob(Blob),
}

/// All that a call's result may depend on, as far as is known before it runs: each part's name, such as
/// "input epochs" or "function train", with its digest.
pub type Parts = BTreeMap<String, String>;

/// What a job turned out to depend on as it ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Uses {
    /// Each top-level package, with its version.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub libraries: BTreeMap<String, String>,
    /// First-party modules that were used in a way that their source does not show: the path below
    /// `sys.path`, with the file's hash.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub modules: BTreeMap<String, String>,
    /// What first-party modules read as they were imported, and the files that it passed to other jobs.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub variables: BTreeMap<String, String>,
    /// The models that it asked for and those that it saved, each with its stamp.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub models: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub saved: BTreeMap<String, String>,
}

impl Uses {
    pub fn extend(&mut self, other: Self) {
        self.libraries.extend(other.libraries);
        self.modules.extend(other.modules);
        self.files.extend(other.files);
        self.variables.extend(other.variables);
        self.models.extend(other.models);
        self.saved.extend(other.saved);
    }
}

/// What one rank leaves behind when its task returns or raises.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Product {
    pub value: Option<Value>,
    /// Its libraries and variables are only named.
    pub uses: Uses,
    /// The value holds a job's handle, which means nothing to another run.
    pub bound_to_run: bool,
}
