//! A checkpoint's models, each as one safetensors file that the plain model loads.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use fs_err::File;
use oarlock_types::Manifest;
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::{Fetched, Shelf, damaged};
use crate::export::refuse_existing;
use crate::safetensors::{Layout, begin_safetensors};

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

/// Some of a tensor's elements, and where they lie.
struct Piece {
    first: u64,
    count: u64,
    part: usize,
    bytes: std::ops::Range<u64>,
}

type Tensors = BTreeMap<String, (Layout, Vec<Piece>)>;

/// Adds the part's tensors that no earlier part has whole, and returns the names of the models.
fn read_header(part: usize, fetched: &Fetched, tensors: &mut Tensors) -> io::Result<Vec<String>> {
    let (mut file, mut length) = (File::open(&fetched.path)?, [0; 8]);
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    let mut header: Map<String, Json> = serde_json::from_reader(io::BufReader::new(file.take(length)))?;
    let metadata = header.remove("__metadata__").unwrap_or_default();
    let text = |name: &str| metadata[name].as_str().unwrap_or_default();
    let mut pieces: BTreeMap<String, (String, Vec<u64>, u64)> = serde_json::from_str(text("pieces"))?;
    for (key, entry) in header {
        let Entry { dtype, shape, data_offsets: (start, end) } = serde_json::from_value(entry)?;
        let count = shape.iter().product();
        let (name, shape, first) = pieces.remove(&key).unwrap_or((key, shape, 0));
        let (_, known) = tensors.entry(name).or_insert((Layout { dtype, shape, size: 0 }, Vec::new()));
        if known.iter().all(|piece| piece.first != first) {
            known.push(Piece { first, count, part, bytes: 8 + length + start..8 + length + end });
        }
    }
    Ok(serde_json::from_str(text("models"))?)
}

impl Shelf {
    /// Writes the models of the newest checkpoint that is whole into `dir`, and returns its step and the files.
    /// It replaces nothing.
    pub fn export(
        &self,
        dir: &Path,
        scratch: &Path,
        warn: impl Fn(String),
    ) -> io::Result<Option<(u64, Vec<PathBuf>)>> {
        for listed in self.list()? {
            let exported = match (&listed.manifest, listed.damage) {
                (Some(manifest), _) => {
                    self.export_one(manifest, dir, scratch).map(|paths| (manifest.step, paths))
                }
                (None, Some(damage)) => damaged(damage),
                (None, None) => continue,
            };
            match exported {
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    warn(format!("{} is passed over: {error}", self.place.join(&listed.name)));
                }
                exported => return exported.map(Some),
            }
        }
        Ok(None)
    }

    fn export_one(&self, manifest: &Manifest, dir: &Path, scratch: &Path) -> io::Result<Vec<PathBuf>> {
        let parts = manifest.parts.iter().map(|part| self.fetch(manifest.index, part, scratch));
        let (parts, mut tensors, mut models) =
            (parts.collect::<io::Result<Vec<_>>>()?, Tensors::new(), Vec::new());
        for (number, part) in parts.iter().enumerate() {
            models = read_header(number, part, &mut tensors)?;
        }
        for (name, (layout, pieces)) in &mut tensors {
            pieces.sort_by_key(|piece| piece.first);
            layout.size = pieces.iter().map(|piece| piece.bytes.end - piece.bytes.start).sum();
            let is_of_model = models.iter().any(|model| name.starts_with(&format!("{model}/")));
            if is_of_model
                && pieces.iter().map(|piece| piece.count).sum::<u64>() != layout.shape.iter().product::<u64>()
            {
                return damaged(format!("it lacks a part of {name}"));
            }
        }
        let paths: Vec<_> =
            models.iter().map(|model| dir.join(format!("{}.safetensors", model.replace('/', "_")))).collect();
        refuse_existing(&paths)?;
        fs_err::create_dir_all(dir)?;
        for (model, path) in models.iter().zip(&paths) {
            let prefix = format!("{model}/");
            let mut own: Vec<_> = tensors
                .iter()
                .filter_map(|(name, tensor)| Some((name.strip_prefix(&prefix)?, tensor)))
                .collect();
            // The widest elements come first, so that all are aligned.
            own.sort_by_key(|(_, (layout, _))| {
                std::cmp::Reverse(layout.size / layout.shape.iter().product::<u64>().max(1))
            });
            let mut file = begin_safetensors(path, own.iter().map(|(key, (layout, _))| (*key, layout)))?;
            for piece in own.iter().flat_map(|(_, (_, pieces))| pieces) {
                let mut part = File::open(&parts[piece.part].path)?;
                part.seek(SeekFrom::Start(piece.bytes.start))?;
                io::copy(&mut part.file_mut().take(piece.bytes.end - piece.bytes.start), file.file_mut())?;
            }
        }
        Ok(paths)
    }
}
