//! Keeps a script's source as it is at submission. `oarlock._rank.submitted` reads the file.

use std::collections::{HashSet, VecDeque};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(crate) const SOURCES: &str = "sources";
/// These bound the search where a project holds data, or is a home directory. The nearest files come first.
const MOST_ENTRIES: usize = 20_000;
const LARGEST_DIRECTORY: usize = 2000;
const MOST_BYTES: u64 = 32 << 20;

/// Python can import from it, and it is no environment.
fn may_hold_modules(dir: &Path) -> bool {
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    name.chars().all(|c| c.is_alphanumeric() || c == '_')
        && name != "__pycache__"
        && !oarlock_image::source::is_environment(dir)
}

/// Writes the script and, for nodes that share `directory`, the Python files below that and beside the script: each as
/// path, NUL, size, NUL, bytes.
pub(crate) fn keep_sources(script: Option<&Path>, directory: Option<&Path>, to: &Path) -> io::Result<()> {
    let script = script.and_then(|script| script.canonicalize().ok());
    let roots =
        script.iter().filter_map(|script| script.parent()).filter(|_| directory.is_some()).chain(directory);
    let mut dirs: VecDeque<PathBuf> = roots.flat_map(Path::canonicalize).collect();
    let (mut files, mut seen, mut entries) = (Vec::from_iter(script.clone()), HashSet::new(), 0);
    while let Some(dir) = dirs.pop_front().filter(|_| entries < MOST_ENTRIES) {
        let listed = seen.insert(dir.clone()).then(|| std::fs::read_dir(&dir).ok()).flatten();
        for entry in listed.into_iter().flatten().flatten().take(LARGEST_DIRECTORY) {
            let path = entry.path();
            entries += 1;
            if path.extension().is_some_and(|kind| kind == "py") {
                files.extend(path.canonicalize());
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) && may_hold_modules(&path) {
                dirs.push_back(path);
            }
        }
    }
    fs_err::create_dir_all(to.parent().unwrap_or(to))?;
    let (mut kept, mut room) = (io::BufWriter::new(fs_err::File::create(to)?), MOST_BYTES);
    for file in files.into_iter().filter(|file| seen.insert(file.clone())) {
        let fits = file.metadata().is_ok_and(|about| about.is_file() && about.len() <= room);
        if let Some(Ok(bytes)) = fits.then(|| std::fs::read(&file)) {
            room = room.saturating_sub(bytes.len() as u64);
            kept.write_all(
                &[file.as_os_str().as_bytes(), format!("\0{}\0", bytes.len()).as_bytes(), &bytes].concat(),
            )?;
        }
    }
    kept.flush()
}
