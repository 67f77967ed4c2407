//! The files that a table's path stands for.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::{Column, arrays, arrow, refuse};

const SPLITS: [&str; 7] = ["train", "test", "validation", "valid", "val", "dev", "eval"];

pub(super) enum Source {
    /// Parquet or Arrow: each file has some of the rows.
    Rows(Vec<PathBuf>),
    /// `.npy` or IDX: each file is a column, under its name.
    Columns(Vec<(String, PathBuf)>),
}

fn name_of(file: &Path) -> String {
    file.file_name().unwrap_or_default().to_string_lossy().into()
}

fn has_rows(file: &Path) -> bool {
    let is_bare = file.extension().is_none() && arrow::is_one(file).unwrap_or_default();
    is_bare
        || [".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc"]
            .iter()
            .any(|end| name_of(file).to_lowercase().ends_with(end))
}

fn column_name(file: &Path) -> Option<String> {
    let name = name_of(file);
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.strip_suffix(".npy")
        .or(name.strip_suffix(".idx"))
        .or(name.contains("idx").then_some(name))
        .map(String::from)
}

/// So that `part-2` comes before `part-10`.
fn natural_order(file: &Path) -> Vec<(usize, Vec<u8>)> {
    let runs = file.as_os_str().as_encoded_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.to_vec())).collect()
}

impl Source {
    pub(super) fn find(path: &Path) -> io::Result<Self> {
        if !fs_err::metadata(path)?.is_dir() {
            return Ok(match arrow::is_one(path)? || has_rows(path) {
                true => Self::Rows(vec![path.into()]),
                false => {
                    Self::Columns(vec![(column_name(path).unwrap_or_else(|| name_of(path)), path.into())])
                }
            });
        }
        if let Some(files) = of_hugging_face(path)? {
            return Ok(Self::Rows(files));
        }
        // Spark and macOS leave files of their own.
        let walk = walkdir::WalkDir::new(path).follow_links(true).into_iter();
        let walk =
            walk.filter_entry(|entry| entry.depth() == 0 || !name_of(entry.path()).starts_with(['.', '_']));
        let mut files = walk
            .map(|entry| entry.map(|entry| entry.into_path()))
            .collect::<Result<Vec<_>, _>>()
            .map_err(io::Error::other)?;
        files.retain(|file| file.is_file());
        files.sort_by_cached_key(|file| natural_order(file));
        if files.iter().any(|file| has_rows(file)) {
            files.retain(|file| has_rows(file));
            return check_is_one_table(path, &files).map(|()| Self::Rows(files));
        }
        let mut columns: Vec<_> = files
            .into_iter()
            .filter(|file| file.parent() == Some(path))
            .filter_map(|file| Some((column_name(&file)?, file)))
            .collect();
        // torchvision keeps each file beside its packed self.
        columns.dedup_by(|later, first| later.0 == first.0);
        if columns.is_empty() {
            refuse(path, "it holds no Parquet, Arrow, .npy or IDX file")
        } else {
            Ok(Self::Columns(columns))
        }
    }

    /// A column that is only in the names of directories, as `label=3`.
    pub(super) fn partition(&self, path: &Path) -> Option<&str> {
        let Self::Rows(files) = self else { return None };
        files[0]
            .strip_prefix(path)
            .ok()?
            .parent()?
            .iter()
            .find_map(|dir| Some(dir.to_str()?.split_once('=')?.0))
    }

    pub(super) fn names(&self) -> io::Result<Vec<String>> {
        match self {
            Self::Rows(files) => arrow::names(&files[0]),
            Self::Columns(columns) => Ok(columns.iter().map(|(name, _)| name.clone()).collect()),
        }
    }

    pub(super) fn open(&self, wanted: &[String]) -> io::Result<Vec<Column>> {
        match self {
            Self::Rows(files) => arrow::open(files, wanted),
            Self::Columns(columns) => {
                let files = wanted.iter().filter_map(|name| columns.iter().find(|(own, _)| own == name));
                files.map(|(name, file)| arrays::open(name, file)).collect()
            }
        }
    }
}

/// Read as one, these would train on the test set, or on rows that were deleted.
fn check_is_one_table(dir: &Path, files: &[PathBuf]) -> io::Result<()> {
    if ["_delta_log", ".hoodie", "metadata/version-hint.text"].iter().any(|log| dir.join(log).exists()) {
        return refuse(dir, "it is a versioned table, whose files hold old rows too; export it as Parquet");
    }
    let splits: BTreeSet<_> = files
        .iter()
        .filter_map(|file| {
            let name = file.strip_prefix(dir).ok()?.to_string_lossy().to_lowercase();
            let mut words = name.rsplit(|each: char| !each.is_alphabetic());
            words.find_map(|word| SPLITS.into_iter().find(|split| *split == word))
        })
        .collect();
    if splits.len() > 1 {
        refuse(dir, format!("it holds the splits {splits:?}; name one file, or give each split a directory"))
    } else {
        Ok(())
    }
}

/// `save_to_disk` lists its files, and later leaves others beside them.
fn of_hugging_face(dir: &Path) -> io::Result<Option<Vec<PathBuf>>> {
    let json = |name| {
        std::fs::read(dir.join(name))
            .ok()
            .and_then(|bytes| serde_json::from_slice::<serde_json::Value>(&bytes).ok())
    };
    if let Some(dict) = json("dataset_dict.json") {
        return refuse(dir, format!("it holds the splits {}; name the directory of one", dict["splits"]));
    }
    let listed = json("state.json").and_then(|state| {
        state["_data_files"]
            .as_array()?
            .iter()
            .map(|file| Some(dir.join(file["filename"].as_str()?)))
            .collect::<Option<Vec<_>>>()
    });
    Ok(listed.filter(|files| !files.is_empty()))
}
