//! Results by what they were made from.

use std::io;

use oarlock_types::{Parts, Uses, Value};
use serde::{Deserialize, Serialize};

use crate::Store;

pub(crate) const CACHE: &str = "cache";
pub(crate) const LATEST: &str = "latest";

#[derive(Clone, Serialize, Deserialize)]
pub struct CacheEntry {
    pub job: String,
    pub parts: Parts,
    pub uses: Uses,
    pub value: Option<Value>,
}

/// Entries lie under their task and inputs, so that a miss finds the one most worth comparing with.
pub struct CacheKey {
    task: String,
    inputs: String,
    pub whole: String,
}

impl CacheKey {
    pub fn new(task: &str, parts: &Parts) -> Self {
        let digest = |parts: &mut dyn Iterator<Item = (&String, &String)>| {
            let mut hasher = blake3::Hasher::new();
            for text in parts.flat_map(|(name, digest)| [name.as_str(), digest]).chain([task]) {
                hasher.update(&text.len().to_le_bytes()).update(text.as_bytes());
            }
            hasher.finalize().to_hex()[..32].to_owned()
        };
        Self {
            task: digest(&mut std::iter::empty()),
            inputs: digest(&mut parts.iter().filter(|(name, _)| name.starts_with("input "))),
            whole: digest(&mut parts.iter()),
        }
    }

    fn directory(&self) -> String {
        format!("{CACHE}/{}/{}", self.task, self.inputs)
    }

    fn latest(&self) -> String {
        format!("{CACHE}/{}/{LATEST}", self.task)
    }
}

impl Store {
    /// An entry that cannot be read is none. Each ends with its own hash, since it may hold a small result.
    pub(crate) fn cache_entry(&self, key: &str) -> io::Result<Option<CacheEntry>> {
        let bytes = self.objects.get(key)?.unwrap_or_default();
        let whole = bytes
            .split_last_chunk::<64>()
            .filter(|(json, hash)| blake3::hash(json).to_hex().as_bytes() == *hash);
        Ok(whole.and_then(|(json, _)| serde_json::from_slice(json).ok()))
    }

    pub fn cached(&self, key: &CacheKey) -> io::Result<Option<CacheEntry>> {
        self.cache_entry(&format!("{}/{}", key.directory(), key.whole))
    }

    /// The task's newest entry with the same inputs, or else with any.
    pub fn nearest(&self, key: &CacheKey) -> io::Result<Option<CacheEntry>> {
        match self.objects.list(&key.directory())?.into_iter().max_by_key(|entry| entry.modified) {
            Some(newest) => self.cache_entry(&format!("{}/{}", key.directory(), newest.name)),
            None => self.cache_entry(&key.latest()),
        }
    }

    /// The entry's blobs are in the store already.
    pub fn remember(&self, key: &CacheKey, entry: &CacheEntry) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(entry)?;
        bytes.push(b'\n');
        bytes.extend(blake3::hash(&bytes).to_hex().as_bytes());
        self.objects.put(&format!("{}/{}", key.directory(), key.whole), &bytes)?;
        self.objects.put(&key.latest(), &bytes)
    }
}
