//! Lays Python, its packages and Oarlock out as they are to be in the image.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use oarlock_types::{Installation, Recipe};

pub(crate) const PREFIX: &str = "/opt/oarlock";
/// Debian 10's and Ubuntu 20.04's C library will do, and PyTorch's wheels need no later one.
const PLATFORM: &str = "manylinux_2_28";
/// uv's variables that choose among builds of a package.
const SOURCES: [&str; 6] = [
    "UV_INDEX",
    "UV_DEFAULT_INDEX",
    "UV_INDEX_URL",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
    "UV_TORCH_BACKEND",
];

pub(crate) fn site(recipe: &Recipe) -> String {
    format!("{PREFIX}/lib/python{}/site-packages", recipe.python)
}

/// The words for `uv pip install`. An option and its value may be one item.
fn words(recipe: &Recipe) -> impl Iterator<Item = &str> {
    recipe.packages.iter().flat_map(|item| match item.split_once(' ').filter(|_| item.starts_with('-')) {
        Some((option, value)) => vec![option, value.trim()],
        None => vec![item.as_str()],
    })
}

fn files(root: &Path) -> io::Result<Vec<PathBuf>> {
    let walk = walkdir::WalkDir::new(root).sort_by_file_name().into_iter();
    let entries =
        walk.filter_entry(|entry| entry.file_name() != "__pycache__").collect::<Result<Vec<_>, _>>()?;
    Ok(entries.into_iter().map(walkdir::DirEntry::into_path).filter(|path| path.is_file()).collect())
}

/// The wheels and the lists of requirements that `word` names, and those that such a list names.
fn named_files(word: &str, directory: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    let name =
        word.rsplit_once(['=', '@']).map_or(word, |(_, name)| name).trim().trim_start_matches("file://");
    let path = directory.join(name.strip_prefix("-r").unwrap_or(name));
    if name.starts_with(['.', '/'])
        && ["pyproject.toml", "setup.py"].iter().any(|file| path.join(file).exists())
    {
        return Err(io::Error::other(format!(
            "{name} is a project; its source travels with each job, so list its requirements, or a wheel of it"
        )));
    }
    let wheels = std::fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut wheels: Vec<_> = wheels
        .filter(|file| !name.is_empty() && file.extension().is_some_and(|kind| kind == "whl"))
        .collect();
    wheels.sort();
    found.extend(wheels);
    if path.is_file() && !found.contains(&path) {
        found.push(path.clone());
        let text = std::fs::read_to_string(&path).unwrap_or_default();
        let lines = text.lines().map(|line| line.split('#').next().unwrap_or(line));
        for word in lines.flat_map(str::split_whitespace) {
            named_files(word, path.parent().unwrap_or(directory), found)?;
        }
    }
    Ok(())
}

pub(crate) struct Installer<'a> {
    pub(crate) recipe: &'a Recipe,
    pub(crate) installation: &'a Installation,
}

impl Installer<'_> {
    /// Of all that goes into the layers from this machine.
    pub(crate) fn digest(&self) -> io::Result<blake3::Hash> {
        let (mut hasher, mut all) = (blake3::Hasher::new(), files(&self.installation.package)?);
        words(self.recipe).try_for_each(|word| named_files(word, Path::new(""), &mut all))?;
        for value in SOURCES.map(|name| std::env::var(name).unwrap_or_default()) {
            // Less the passwords in them, which change.
            value
                .split(' ')
                .for_each(|url| _ = hasher.update(url.rsplit('@').next().unwrap_or(url).as_bytes()));
        }
        for file in all {
            let mut content = blake3::Hasher::new();
            content.update_reader(fs_err::File::open(&file)?)?;
            hasher
                .update(file.file_name().unwrap_or_default().as_encoded_bytes())
                .update(content.finalize().as_bytes());
        }
        Ok(hasher.finalize())
    }

    fn uv(&self) -> io::Result<Command> {
        let missing = |_| io::Error::other("building an image needs uv; run `pip install uv`");
        let found =
            which::which(self.installation.python.with_file_name("uv")).or_else(|_| which::which("uv"));
        Ok(Command::new(found.map_err(missing)?))
    }

    /// Every pod starts afresh, and without bytecode importing PyTorch takes twice as long.
    fn compile(&self, root: &Path) -> io::Result<()> {
        let mut command = Command::new(&self.installation.python);
        command.args([
            "-P",
            "-m",
            "compileall",
            "-qq",
            "-f",
            "-j0",
            "--invalidation-mode=checked-hash",
            "-p/",
            "-s",
        ]);
        // It fails for any file that is not meant for this Python, which packages do hold.
        command
            .args([root, root])
            .env("PYTHONHASHSEED", "0")
            .env_remove("PYTHONPYCACHEPREFIX")
            .output()
            .map(drop)
    }

    /// One that runs on any base, for CUDA's, which have none.
    pub(crate) fn python(&self, root: &Path) -> io::Result<()> {
        let (all, home) = (root.join("all"), root.join(&PREFIX[1..]).join("python"));
        crate::run(
            self.uv()?
                .args(["python", "install", "--no-bin", "--install-dir"])
                .arg(&all)
                .arg(&self.recipe.python),
        )?;
        let is_it = |path: &PathBuf| !path.is_symlink() && path.join("bin/python3").exists();
        let found = fs_err::read_dir(&all)?.flatten().map(|entry| entry.path()).find(is_it);
        fs_err::create_dir_all(home.with_file_name(""))?;
        fs_err::rename(found.ok_or(io::Error::other("uv has installed no Python"))?, &home)?;
        fs_err::remove_dir_all(all)?;
        self.compile(root)
    }

    pub(crate) fn packages(&self, root: &Path) -> io::Result<()> {
        let site = root.join(&site(self.recipe)[1..]);
        let platform = format!("{}-{PLATFORM}", std::env::consts::ARCH);
        let mut uv = self.uv()?;
        uv.args([
            "pip",
            "install",
            "--quiet",
            "--no-installer-metadata",
            "--python-platform",
            &platform,
            "--python",
        ]);
        uv.arg(&self.installation.python).arg("--target").arg(&site);
        crate::run(uv.args(words(self.recipe)).arg("cloudpickle>=3"))?;
        // Scripts begin with the path of this machine's Python, and `RECORD` has their hashes.
        for script in files(&site.join("bin")).unwrap_or_default() {
            let text = std::fs::read_to_string(&script).unwrap_or_default();
            let is_start =
                |line: &&str| ["#!", "'''exec'", "' '''"].iter().any(|start| line.starts_with(start));
            if text.lines().take_while(is_start).any(|line| line.contains("python")) {
                let rest: String = text.split_inclusive('\n').skip_while(is_start).collect();
                replace(&script, format!("#!/usr/bin/env python3\n{rest}"))?;
            }
        }
        for record in fs_err::read_dir(&site)?.flatten().map(|entry| entry.path().join("RECORD")) {
            if let Ok(text) = std::fs::read_to_string(&record) {
                replace(
                    &record,
                    text.split_inclusive('\n').filter(|line| !line.starts_with("bin/")).collect(),
                )?;
            }
        }
        self.compile(root)
    }

    pub(crate) fn oarlock(&self, root: &Path) -> io::Result<()> {
        let (site, package) = (root.join(&site(self.recipe)[1..]), &self.installation.package);
        let about =
            package.with_file_name(format!("oarlock-{}.dist-info/METADATA", env!("CARGO_PKG_VERSION")));
        for file in files(package)?.into_iter().chain(about.exists().then_some(about)) {
            let to = site.join(file.strip_prefix(package.with_file_name("")).map_err(io::Error::other)?);
            fs_err::create_dir_all(to.with_file_name(""))?;
            fs_err::copy(file, to)?;
        }
        self.compile(root)
    }
}

/// The file may be a link into uv's cache.
fn replace(file: &Path, text: String) -> io::Result<()> {
    let permissions = fs_err::metadata(file)?.permissions();
    fs_err::remove_file(file)?;
    fs_err::write(file, text)?;
    fs_err::set_permissions(file, permissions)
}
