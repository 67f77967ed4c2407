//! Finds the store: by variable, by profile, or at the project's root.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oarlock_types::{Location, Place, variables};
use serde::Deserialize;

use crate::{Error, Result};

const DEFAULT_NAME: &str = ".oarlock";
const SETTINGS: &str = "oarlock.toml";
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    #[serde(default)]
    profiles: BTreeMap<String, Profile>,
}

#[derive(Default, Deserialize)]
struct Profile {
    backend: Option<String>,
    store: Option<PathBuf>,
    #[serde(flatten)]
    others: toml::Table,
}

/// `OARLOCK_STORE`, the store of the profile that `on` or `OARLOCK_ON` names, or `.oarlock` at the root of
/// the project around the working directory.
pub fn locate(on: Option<&str>) -> Result<Location> {
    let here = std::env::current_dir()?;
    // Another user's marker, in /tmp say, must not draw our runs into their directory.
    let is_root = |dir: &&Path| PROJECT_MARKERS.iter().any(|marker| is_ours(&dir.join(marker)));
    let root = here.ancestors().find(is_root).unwrap_or(&here);
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let on = on.map(String::from).or_else(|| Some(variable(variables::ON)?.to_string_lossy().into()));
    let profile = on.map(|name| profile(root, &name)).transpose()?.unwrap_or_default();
    match (variable(variables::STORE), profile.store) {
        (Some(store), _) => at(parse_place(store.as_ref(), &here)?, true),
        (None, Some(store)) => at(parse_place(&store, root)?, true),
        (None, None) => at(Place::Directory(root.join(DEFAULT_NAME)), false),
    }
}

fn at(place: Place, chosen: bool) -> Result<Location> {
    let local = match &place {
        Place::Directory(root) => root.clone(),
        Place::S3 { .. } => {
            let home = || Some(std::env::home_dir()?.join(".cache"));
            let cache = std::env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
            let missing = || Error::Settings("a store on S3 needs HOME or XDG_CACHE_HOME".into());
            // Two servers may have buckets of one name.
            let name = format!("{:?} {place}", crate::objects::endpoint()?);
            let name = &blake3::hash(name.as_bytes()).to_hex()[..16];
            std::path::absolute(cache.or_else(home).ok_or_else(missing)?.join("oarlock").join(name))?
        }
    };
    Ok(Location { place, local, chosen })
}

fn profile(root: &Path, name: &str) -> Result<Profile> {
    let file = root.join(SETTINGS);
    let refuse = |problem: String| Err(Error::Settings(format!("{}: {problem}", file.display())));
    let text = if file.exists() { fs_err::read_to_string(&file)? } else { String::new() };
    let mut profiles = match toml::from_str::<Settings>(&text) {
        Ok(settings) => settings.profiles,
        Err(error) => return refuse(error.to_string().trim_end().into()),
    };
    profiles.entry("local".into()).or_default();
    let Some(profile) = profiles.remove(name) else {
        let known: Vec<_> = profiles.into_keys().collect();
        return refuse(format!("there is no profile {name:?}; there is {}", known.join(", ")));
    };
    match (profile.backend.as_deref(), profile.others.keys().next()) {
        (None | Some("local"), None) => Ok(profile),
        (None | Some("local"), Some(key)) => refuse(format!("a local profile has no setting {key:?}")),
        (Some(backend), _) => refuse(format!("there is no backend {backend:?}; there is local")),
    }
}

pub(crate) fn is_ours(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw())
}
