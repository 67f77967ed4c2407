//! The profiles of `oarlock.toml`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oarlock_types::{Heritage, KubernetesProfile, SlurmProfile, variables};
use serde::Deserialize;

use crate::location::project_root;
use crate::{Error, Result};

pub(crate) const SETTINGS: &str = "oarlock.toml";
const BACKENDS: [&str; 3] = ["local", "slurm", "kubernetes"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    #[serde(default)]
    profiles: BTreeMap<String, Written>,
}

#[derive(Default, Deserialize)]
struct Written {
    backend: Option<String>,
    store: Option<PathBuf>,
    #[serde(flatten)]
    others: toml::Table,
}

#[derive(Default)]
pub enum Backend {
    #[default]
    Local,
    Slurm(Box<SlurmProfile>),
    Kubernetes(Box<KubernetesProfile>),
}

#[derive(Default)]
pub struct Profile {
    /// `None` if the user has named none.
    pub name: Option<String>,
    pub backend: Backend,
    pub(crate) store: Option<PathBuf>,
}

/// In one of Oarlock's pods.
pub fn heritage() -> Option<Heritage> {
    let file = Path::new(&std::env::var_os(variables::POD)?).join(Heritage::FILE);
    serde_json::from_slice(&std::fs::read(file).ok()?).ok()
}

/// The profile that `on` or `OARLOCK_ON` names.
pub fn profile(on: Option<&str>) -> Result<Profile> {
    let named = || Some(oarlock_os::variable_os(variables::ON)?.display().to_string());
    match on.map(String::from).or_else(named) {
        Some(name) => {
            if let Some(Heritage { profile, .. }) = heritage().filter(|it| it.profile_name == name) {
                return Ok(Profile {
                    name: Some(name),
                    backend: Backend::Kubernetes(profile.into()),
                    store: None,
                });
            }
            let root = project_root()?;
            let file = root.join(SETTINGS);
            let text = if file.exists() { fs_err::read_to_string(&file) } else { Ok(String::new()) };
            read(&text?, name, &root)
                .map_err(|problem| Error::Settings(format!("{}: {problem}", file.display())))
        }
        None => Ok(Profile::default()),
    }
}

fn read(text: &str, name: String, root: &Path) -> std::result::Result<Profile, String> {
    let mut profiles =
        toml::from_str::<Settings>(text).map_err(|error| error.to_string().trim_end().to_owned())?.profiles;
    for backend in BACKENDS {
        profiles.entry(backend.into()).or_default().backend.get_or_insert(backend.into());
    }
    let Some(Written { backend, store, others }) = profiles.remove(&name) else {
        return Err(format!(
            "there is no profile {name:?}; there is {}",
            Vec::from_iter(profiles.into_keys()).join(", ")
        ));
    };
    let wrong =
        |error: toml::de::Error| format!("profile {name}: {}", error.to_string().trim().replace('\n', " "));
    let backend = match (backend.as_deref().unwrap_or("local"), others.keys().next()) {
        ("local", None) => Backend::Local,
        ("local", Some(key)) => return Err(format!("a local profile has no setting {key:?}")),
        ("kubernetes", _) => Backend::Kubernetes(others.try_into().map_err(wrong)?),
        ("slurm", _) => {
            let profile: SlurmProfile = others.try_into().map_err(wrong)?;
            let at_home = |venv: &Path| Some(std::env::home_dir()?.join(venv.strip_prefix("~").ok()?));
            let venv = profile.venv.as_deref().map(|venv| at_home(venv).unwrap_or(root.join(venv)));
            Backend::Slurm(SlurmProfile { venv, ..profile }.into())
        }
        (backend, _) => {
            return Err(format!("there is no backend {backend:?}; there is {}", BACKENDS.join(", ")));
        }
    };
    Ok(Profile { name: Some(name), backend, store })
}
