//! What a job's pods find in the store, and how each makes it its own.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use oarlock_store::{Locker, Owner, Store};
use oarlock_types::{Heritage, Program};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::cluster::posting::VERSION;
use crate::cluster::{Cargo, Errand};

const FILES: &str = "files";

#[derive(Serialize, Deserialize)]
pub(crate) struct Parcel {
    version: String,
    pub(crate) heritage: Heritage,
    pub(crate) cargo: Cargo,
    pub(crate) generation: u32,
    pub(crate) job: String,
    pub(crate) nodes: u32,
    pub(crate) variables: BTreeMap<String, String>,
    directory: PathBuf,
    files: Vec<String>,
}

fn name_of(file: &Path) -> String {
    file.file_name().unwrap_or_default().to_string_lossy().into()
}

pub(super) fn send_file(parcels: &Locker, file: &Path) -> io::Result<()> {
    parcels.put_bytes(&format!("{FILES}/{}", name_of(file)), &fs_err::read(file)?)
}

impl Parcel {
    pub(super) fn new(errand: Errand, heritage: Heritage) -> Self {
        let Errand { cargo, generation, job, needs, directory, files, variables, .. } = errand;
        let (version, files) = (VERSION.into(), files.iter().map(|file| name_of(file)).collect());
        Self {
            version,
            heritage,
            cargo,
            generation,
            job,
            nodes: needs.max_nodes,
            variables,
            directory,
            files,
        }
    }

    pub(crate) fn find(parcels: &Locker, name: &str) -> Result<Option<Self>, Error> {
        let Some(json) = parcels.get::<serde_json::Value>(name)? else { return Ok(None) };
        match json["version"].as_str().unwrap_or_default() {
            VERSION => Ok(Some(serde_json::from_value(json).map_err(io::Error::from)?)),
            theirs => {
                Err(Error::Refused(format!("this image has Oarlock {VERSION}, and the job needs {theirs}")))
            }
        }
    }

    /// Brings the job's code into `home`, the project's files and the inputs, and enters the job's directory.
    pub(crate) fn unpack(&mut self, store: &Store, parcels: &Locker, home: &Path) -> Result<(), Error> {
        fs_err::write(home.join(Heritage::FILE), serde_json::json!(self.heritage).to_string())?;
        for name in &self.files {
            let lost = || io::Error::other("the job's code is not in the store");
            fs_err::write(home.join(name), parcels.bytes(&format!("{FILES}/{name}"))?.ok_or_else(lost)?)?;
        }
        if let Some(source) = &self.heritage.source {
            oarlock_image::source::unpack(store.kept(source)?, &self.heritage.root)?;
        }
        fs_err::create_dir_all(&self.directory)?;
        std::env::set_current_dir(&self.directory)?;
        let Cargo::Task(commission) = &mut self.cargo else { return Ok(()) };
        commission.retrieve_inputs(store, &Owner(self.job.clone()))?;
        if let Program::Task(call) = &mut commission.spec.program {
            let mut brief: serde_json::Value = serde_json::from_str(&call.brief).map_err(io::Error::from)?;
            call.code = home.join(name_of(&call.code));
            brief["code"] = call.code.to_string_lossy().into();
            brief["driver"]["code"] = home.to_string_lossy().into();
            brief["driver"]["blobs"] = store.location.local.to_string_lossy().into();
            call.brief = brief.to_string();
        }
        Ok(())
    }
}
