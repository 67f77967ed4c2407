//! Small objects in a run, for processes that share nothing else: a job's submitter and its pods.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Run;

/// They may hold a task's `env`, so they go once the run has ended.
pub(crate) const PARCELS: &str = "parcels";

#[derive(Clone)]
pub struct Locker {
    run: Run,
    prefix: String,
}

impl Run {
    /// What pods are to run. An export's stays for as long as the run does.
    pub fn parcels(&self, of_export: bool) -> Locker {
        Locker { run: self.clone(), prefix: self.key(if of_export { "export" } else { PARCELS }) }
    }

    /// What the pods of the Job `name` tell each other, and what is known of their ends.
    pub fn pods(&self, name: &str) -> Locker {
        Locker { run: self.clone(), prefix: self.key(&format!("pods/{name}")) }
    }
}

impl Locker {
    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }

    pub fn put_bytes(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.run.objects().put(&self.key(name), bytes)
    }

    pub fn bytes(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        self.run.objects().get(&self.key(name))
    }

    /// False if another writer has come first.
    pub fn create(&self, name: &str, value: &impl Serialize) -> io::Result<bool> {
        self.run.objects().create(&self.key(name), &serde_json::to_vec(value)?)
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        let unreadable = |_| {
            io::Error::other(format!("{} is damaged, or another version of Oarlock wrote it", self.key(name)))
        };
        self.bytes(name)?.map(|bytes| serde_json::from_slice(&bytes).map_err(unreadable)).transpose()
    }

    pub fn names(&self, directory: &str) -> io::Result<Vec<String>> {
        Ok(self.run.objects().list(&self.key(directory))?.into_iter().map(|each| each.name).collect())
    }
}
