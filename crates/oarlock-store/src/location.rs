//! Finds the store: by variable, by profile, or at the project's root.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oarlock_os::variable_os;
use oarlock_types::{Location, Place, variables};

use crate::settings::SETTINGS;
use crate::{Error, Profile, Result};

const DEFAULT_NAME: &str = ".oarlock";
const PROJECT_MARKERS: [&str; 4] = [DEFAULT_NAME, SETTINGS, "pyproject.toml", ".git"];

/// A relative path starts at `base`.
pub(crate) fn parse_place(text: &Path, base: &Path) -> Result<Place> {
    match text.to_str().and_then(|text| text.split_once("://")) {
        None => Ok(Place::Directory(std::path::absolute(base.join(text))?)),
        Some(("s3", rest)) if !rest.starts_with('/') && !rest.is_empty() => {
            let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            Ok(Place::S3 { bucket: bucket.into(), prefix: prefix.trim_matches('/').into() })
        }
        Some(_) => {
            Err(Error::Settings(format!("{} is neither a directory nor s3://BUCKET/PREFIX", text.display())))
        }
    }
}

pub fn project_root() -> Result<PathBuf> {
    let here = std::env::current_dir()?;
    // Another user's marker, in /tmp say, must not draw our runs into their directory.
    let is_root = |dir: &&Path| PROJECT_MARKERS.iter().any(|marker| is_ours(&dir.join(marker)));
    Ok(here.ancestors().find(is_root).unwrap_or(&here).into())
}

impl Profile {
    /// `OARLOCK_STORE`, the profile's own store, or `.oarlock` at the root of the project around the working directory.
    pub fn location(&self) -> Result<Location> {
        match (variable_os(variables::STORE), &self.store) {
            (Some(store), _) => at(parse_place(store.as_ref(), &std::env::current_dir()?)?, true),
            (None, Some(store)) => at(parse_place(store, &project_root()?)?, true),
            (None, None) => at(Place::Directory(project_root()?.join(DEFAULT_NAME)), false),
        }
    }
}

/// The store of the profile that `on` or `OARLOCK_ON` names.
pub fn locate(on: Option<&str>) -> Result<Location> {
    crate::profile(on)?.location()
}

fn at(place: Place, chosen: bool) -> Result<Location> {
    let local = match &place {
        Place::Directory(root) => root.clone(),
        Place::S3 { .. } => {
            let home = || Some(std::env::home_dir()?.join(".cache"));
            let cache =
                variable_os(variables::POD).or_else(|| variable_os("XDG_CACHE_HOME")).map(PathBuf::from);
            let missing = || Error::Settings("a store on S3 needs HOME or XDG_CACHE_HOME".into());
            // Two servers may have buckets of one name.
            let name = format!("{:?} {place}", crate::objects::endpoint()?);
            let name = &blake3::hash(name.as_bytes()).to_hex()[..16];
            std::path::absolute(cache.or_else(home).ok_or_else(missing)?.join("oarlock").join(name))?
        }
    };
    Ok(Location { place, local, chosen, is_crowded: false })
}

pub(crate) fn is_ours(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw())
}
