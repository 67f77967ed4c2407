//! What a job turned out to depend on as it ran, and whether that is still the same.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use oarlock_types::{Setting, Uses};
use parking_lot::Mutex;

const HASHED: u64 = 64 << 20;
/// No installed version matches it.
const UNCERTAIN: &str = "a version that was replaced while the job ran";

/// What is in one directory of `sys.path`.
struct Site {
    stamp: String,
    /// Each top-level name, with its entry in the directory.
    entries: HashMap<String, PathBuf>,
    /// Each top-level name, with the versions of the distributions that install it.
    versions: HashMap<String, BTreeSet<String>>,
}

static SITES: LazyLock<Mutex<HashMap<PathBuf, Arc<Site>>>> = LazyLock::new(Mutex::default);

pub fn modified(path: &Path) -> String {
    path.metadata()
        .map(|about| format!("{}.{}:{}", about.mtime(), about.mtime_nsec(), about.len()))
        .unwrap_or_default()
}

fn top_name(path: &str) -> &str {
    path.split(['/', '.', ',']).next().unwrap_or(path)
}

impl Site {
    fn of(dir: &Path) -> Arc<Self> {
        let (mut sites, stamp) = (SITES.lock(), modified(dir));
        if sites.get(dir).is_none_or(|site| site.stamp != stamp) {
            sites.insert(dir.into(), Arc::new(Self::read(dir, stamp)));
        }
        sites[dir].clone()
    }

    fn read(dir: &Path, stamp: String) -> Self {
        let mut site = Self { stamp, entries: HashMap::new(), versions: HashMap::new() };
        for entry in std::fs::read_dir(dir).into_iter().flatten().flatten() {
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            if let Some((_, version)) = name.strip_suffix(".dist-info").and_then(|stem| stem.split_once('-'))
            {
                // Two commits of a library that is installed from git often have one version.
                let origin = std::fs::read(path.join("direct_url.json"))
                    .map(|json| format!(" ({:.8})", blake3::hash(&json).to_hex()));
                let version = format!("{version}{}", origin.unwrap_or_default());
                let record = std::fs::read_to_string(path.join("RECORD")).unwrap_or_default();
                for package in record.lines().map(top_name).collect::<BTreeSet<_>>() {
                    site.versions.entry(package.into()).or_default().insert(version.clone());
                }
            } else if !name.contains('.') || name.ends_with(".py") || name.ends_with(".so") {
                site.entries.insert(top_name(&name).into(), path);
            }
        }
        site
    }

    /// A package that no installer has recorded is known by its files' sizes and times.
    fn version(&self, package: &str) -> Option<String> {
        let entry = self.entries.get(package)?;
        Some(match self.versions.get(package) {
            Some(versions) => Vec::from_iter(versions.iter().cloned()).join(", "),
            None => {
                let files = walkdir::WalkDir::new(entry)
                    .sort_by_file_name()
                    .into_iter()
                    .flatten()
                    .map(|entry| entry.into_path());
                let code =
                    files.filter(|file| file.extension().is_some_and(|kind| kind == "py" || kind == "so"));
                format!(
                    "files {:.8}",
                    blake3::hash(code.map(|file| modified(&file)).collect::<String>().as_bytes()).to_hex()
                )
            }
        })
    }
}

fn directories(setting: &Setting) -> impl Iterator<Item = PathBuf> {
    setting.path.iter().map(|entry| setting.directory.join(entry))
}

fn is_site(dir: &Path) -> bool {
    dir.ends_with("site-packages") || dir.ends_with("dist-packages")
}

/// Changes when a library is installed in the environment at `prefix`.
pub fn installed_in(prefix: &Path) -> String {
    let libraries = std::fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    libraries.map(|each| modified(&each.path().join("site-packages"))).collect()
}

/// For `Setting::libraries`.
pub fn stamp(setting: &Setting) -> String {
    directories(setting).filter(|dir| is_site(dir)).map(|dir| modified(&dir)).collect()
}

fn versions(setting: &Setting, packages: impl IntoIterator<Item = String>) -> BTreeMap<String, String> {
    let mut packages = packages.into_iter().peekable();
    let sites: Vec<_> = directories(setting)
        .filter(|_| packages.peek().is_some())
        .map(|dir| (is_site(&dir), Site::of(&dir)))
        .collect();
    // A project's `wandb` directory of logs is not the library.
    let holds =
        |(is_site, site): &&(bool, Arc<Site>), package: &str| *is_site || site.versions.contains_key(package);
    let version = |package: &str| {
        sites.iter().filter(|site| holds(site, package)).find_map(|(_, site)| site.version(package))
    };
    packages
        .map(|package| (version(&package).unwrap_or("none".into()), package))
        .map(|(version, package)| (package, version))
        .collect()
}

/// Where a job runs, or would.
#[derive(Clone)]
pub struct Surroundings {
    pub setting: Setting,
    /// What it has on top of this process's variables.
    pub env: BTreeMap<String, String>,
}

impl Surroundings {
    /// The value that the job inherits. What Oarlock sets for each rank is covered by the gang's size and device.
    fn variable(&self, name: &str) -> String {
        // A pod's own are its image's and its profile's, which the key has.
        let inherits =
            self.setting.libraries.is_some() && !self.setting.unset.iter().any(|unset| unset == name);
        let inherited = || std::env::var_os(name).filter(|_| inherits);
        let value = self
            .env
            .get(name)
            .map(Into::into)
            .or_else(inherited)
            .filter(|_| name != oarlock_os::gpus::VISIBLE);
        value.map_or("unset".into(), |value| blake3::hash(value.as_encoded_bytes()).to_hex()[..32].into())
    }

    /// Fills in the versions and values, for a job that has just ended.
    pub fn resolve(&self, uses: Uses) -> Uses {
        let names = uses.libraries.into_keys().filter(|_| self.setting.libraries.is_some());
        let mut libraries = versions(&self.setting, names);
        if !libraries.is_empty() && Some(stamp(&self.setting)) != self.setting.libraries {
            libraries.values_mut().for_each(|version| *version = UNCERTAIN.into());
        }
        let variables = uses
            .variables
            .into_keys()
            .map(|name| (self.variable(&name), name))
            .map(|(value, name)| (name, value));
        Uses { libraries, variables: variables.collect(), ..uses }
    }

    /// What a job would find otherwise today, in words.
    pub fn changes(&self, uses: &Uses) -> Vec<String> {
        let now = versions(&self.setting, uses.libraries.keys().cloned());
        let libraries = uses.libraries.iter().zip(now.values()).filter(|((_, then), now)| then != now);
        let hash = |file: &str| {
            directories(&self.setting)
                .find_map(|dir| Some(blake3::hash(&std::fs::read(dir.join(file)).ok()?).to_string()))
        };
        let modules = uses.modules.iter().filter(|(file, then)| hash(file).as_ref() != Some(then));
        let files = uses
            .files
            .iter()
            .filter(|(file, then)| fingerprint(&self.setting.directory.join(file)) != **then);
        let variables = uses.variables.iter().filter(|(name, then)| self.variable(name) != **then);
        libraries
            .map(|((name, then), now)| format!("library {name} changed from {then} to {now}"))
            .chain(modules.map(|(file, _)| format!("module {file} changed")))
            .chain(files.map(|(file, _)| format!("file {file} changed")))
            .chain(variables.map(|(name, _)| format!("variable {name} changed")))
            .collect()
    }
}

/// A small file's content, or a large one's or a directory's sizes and times. With a slash, a directory's names.
pub fn fingerprint(path: &Path) -> String {
    let names = |dir| std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let text = match path.metadata() {
        Err(_) => return "absent".into(),
        Ok(_) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => format!(
            "{:?}",
            names(path).filter(|name| name != "__pycache__" && name != ".oarlock").collect::<BTreeSet<_>>()
        )
        .into(),
        Ok(about) if about.is_file() && about.len() <= HASHED => std::fs::read(path).unwrap_or_default(),
        Ok(_) => {
            let files =
                walkdir::WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().flatten();
            files.map(|entry| modified(entry.path())).collect::<String>().into()
        }
    };
    blake3::hash(&text).to_hex()[..32].into()
}
