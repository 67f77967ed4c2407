//! A project's files as one archive, which is the same for the same files.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use ignore::WalkBuilder;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use oarlock_types::size;

use crate::layer;

/// In `.gitignore`'s syntax, and it wins over that and over `NEVER`.
const IGNORE_FILE: &str = ".oarlockignore";
const NEVER: &[&str] = &[
    ".{git,hg,oarlock,cache,ipynb_checkpoints}",
    "{__pycache__,node_modules,.*_cache}/",
    "{.env*,*.env}",
    "*.{pem,key,p12,pfx,ppk,jks,tfstate,kubeconfig}",
    ".{*_history,git-credentials,netrc,npmrc,pgpass,pypirc,s3cfg}",
    ".{aws,azure,config,docker,gnupg,huggingface,kaggle,kube,ssh}/",
    "{credentials,kubeconfig}",
    "!{credentials,kubeconfig}/",
    "{credentials,kaggle,secrets}.{json,toml,yaml,yml}",
];
/// A key or a kubeconfig is small, and known by these under any name, as in a cloud account's JSON file.
const KEY: (usize, [&str; 3]) =
    (64 << 10, ["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----", "\ncurrent-context: "]);
const MOST_FILES: usize = 100_000;
const NAMED: usize = 8;

/// A virtual environment, or conda's.
pub fn is_environment(dir: &Path) -> bool {
    ["pyvenv.cfg", "conda-meta"].iter().any(|marker| dir.join(marker).exists())
}

/// Git does not ignore what it tracks.
fn tracked_though_ignored(root: &Path) -> Vec<PathBuf> {
    let listed =
        Command::new("git").args(["ls-files", "-z", "-ci", "--exclude-standard"]).current_dir(root).output();
    let names = listed.map(|output| output.stdout).unwrap_or_default();
    names
        .split(|byte| *byte == 0)
        .filter(|name| !name.is_empty())
        .map(|name| root.join(OsStr::from_bytes(name)))
        .collect()
}

/// Each with its size. Links are kept as links.
fn list(root: &Path, store: &Path) -> io::Result<Vec<(PathBuf, u64)>> {
    let mut never = GitignoreBuilder::new(root);
    NEVER.iter().try_for_each(|line| never.add_line(None, line).map(drop)).map_err(io::Error::other)?;
    never.add(root.join(IGNORE_FILE));
    let (never, store) = (never.build().map_err(io::Error::other)?, store.to_owned());
    let rules = never.clone();
    let mut walk = WalkBuilder::new(root);
    walk.hidden(false).ignore(false).add_custom_ignore_filename(IGNORE_FILE);
    // Outside a repository, a `.gitignore` further up is somebody else's.
    let is_in_git = root.ancestors().any(|dir| dir.join(".git").exists());
    walk.require_git(is_in_git).parents(is_in_git);
    walk.sort_by_file_name(Ord::cmp).filter_entry(move |entry| {
        let (path, is_dir) = (entry.path(), entry.file_type().is_some_and(|kind| kind.is_dir()));
        !(never.matched(path, is_dir).is_ignore() || is_dir && (path == store || is_environment(path)))
    });
    let mut files = Vec::new();
    let is_wanted = |path: &PathBuf| !rules.matched_path_or_any_parents(path, false).is_ignore();
    for path in tracked_though_ignored(root).into_iter().filter(is_wanted) {
        files.extend(path.metadata().ok().map(|about| (path, about.len())));
    }
    for entry in walk.build() {
        let entry = match entry {
            Ok(entry) if entry.depth() > 0 => entry,
            Err(error) if error.io_error().is_some() => return Err(io::Error::other(error)),
            // Git passes over a pattern that it cannot read, too.
            _ => continue,
        };
        let about = fs_err::symlink_metadata(entry.path())?;
        files.push((entry.into_path(), if about.is_file() { about.len() } else { 0 }));
        if files.len() > MOST_FILES {
            let last = files[MOST_FILES].0.parent().unwrap_or(root).display();
            return Err(io::Error::other(format!(
                "{} holds more than {MOST_FILES} files, as in {last}; leave data out with .gitignore or {IGNORE_FILE}",
                root.display()
            )));
        }
    }
    Ok(files)
}

fn too_large(root: &Path, mut files: Vec<(PathBuf, u64)>, total: u64, most: u64) -> io::Error {
    files.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
    let line = |(path, bytes): &(PathBuf, u64)| {
        format!("  {:>10}  {}\n", size::brief(*bytes), path.strip_prefix(root).unwrap_or(path).display())
    };
    io::Error::other(format!(
        "the files in {} take {}, and at most {} travel with a job. The largest are:\n{}Leave them out with \
        .gitignore or {IGNORE_FILE}, and pass data as a File or a Dir; or raise `max_source` in the profile.",
        root.display(),
        size::brief(total),
        size::brief(most),
        files.iter().take(NAMED).filter(|(_, size)| *size > 0).map(line).collect::<String>()
    ))
}

/// `store` is left out, and so are secrets and what git ignores.
pub fn pack(root: &Path, store: &Path, most_bytes: u64) -> io::Result<Vec<u8>> {
    let files = list(root, store)?;
    let total = files.iter().map(|(_, size)| size).sum();
    if total > most_bytes {
        return Err(too_large(root, files, total, most_bytes));
    }
    let (own_rules, _) = Gitignore::new(root.join(IGNORE_FILE));
    let is_key = |path: &Path, size| {
        let may_be = size as usize <= KEY.0 && !own_rules.matched(path, false).is_whitelist();
        let holds_one =
            |bytes: Vec<u8>| KEY.1.iter().any(|mark| memchr::memmem::find(&bytes, mark.as_bytes()).is_some());
        may_be
            && path.extension().is_none_or(|kind| kind != "py")
            && path.is_file()
            && std::fs::read(path).is_ok_and(holds_one)
    };
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (path, _) in files.into_iter().filter(|(path, size)| !is_key(path, *size)) {
        layer::append(&mut archive, root, &path)?;
    }
    archive.into_inner()?.finish()
}

/// What is there already stays, such as a volume that is mounted inside the project.
pub fn unpack(archive: impl Read, root: &Path) -> io::Result<()> {
    fs_err::create_dir_all(root)?;
    for entry in tar::Archive::new(GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        if root.join(entry.path()?).symlink_metadata().is_err() {
            entry.set_preserve_mtime(false);
            entry.unpack_in(root)?;
        }
    }
    Ok(())
}
