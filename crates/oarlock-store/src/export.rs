//! A value for people and other programs: as plain JSON, and as files. Nothing is unpickled.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use fs_err::File;
use oarlock_types::{Blob, Value};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::Store;
use crate::plain::{described, index_of, plain};
use crate::safetensors::{Layout, begin_safetensors};
use crate::values::Data;

const RESULT: &str = "result.json";
const ARRAYS: &str = "arrays.safetensors";

#[derive(Deserialize)]
pub(crate) struct Document {
    pub(crate) tree: Json,
    #[serde(default)]
    blobs: Vec<Blob>,
    #[serde(default)]
    pub(crate) files: Vec<Data>,
    #[serde(default)]
    arrays: Vec<Array>,
    #[serde(default)]
    pub(crate) models: Vec<Json>,
}

#[derive(Deserialize)]
struct Array {
    blob: usize,
    start: u64,
    #[serde(flatten)]
    layout: Layout,
}

pub(crate) fn refuse_existing(paths: &[PathBuf]) -> io::Result<()> {
    match paths.iter().find(|path| path.symlink_metadata().is_ok()) {
        Some(path) => {
            Err(io::Error::other(format!("{} exists already; name another directory", path.display())))
        }
        None => Ok(()),
    }
}

impl Store {
    pub(crate) fn parse(&self, value: &Value) -> io::Result<Document> {
        Ok(serde_json::from_slice(&self.document(value)?)?)
    }

    /// Files, arrays and other objects are only described.
    pub fn plain(&self, value: &Value) -> io::Result<Json> {
        Ok(plain(self.parse(value)?.tree, "", &mut |_, node| described(node)))
    }

    /// Writes a value that `retrieve` has brought into `dir`, and returns what it wrote. It replaces nothing.
    pub fn export(&self, value: &Value, dir: &Path) -> io::Result<Vec<PathBuf>> {
        let Document { tree, blobs, files, arrays, .. } = self.parse(value)?;
        let (mut trees, mut named_arrays) = (Vec::new(), Vec::new());
        let mut taken = std::collections::HashSet::from([RESULT.to_owned(), ARRAYS.into()]);
        let result = plain(tree, "", &mut |path, mut node| {
            let index = index_of(&node);
            match (node["$"].as_str(), files.get(index), arrays.get(index)) {
                (Some("file" | "dir"), Some(Data::Tree(tree)), _) => {
                    let numbered = (2..).map(|count| format!("{count}-{}", tree.name));
                    let mut names =
                        [tree.name.clone(), format!("{path}-{}", tree.name)].into_iter().chain(numbered);
                    let name = names
                        .find(|name| !name.contains('/') && taken.insert(name.clone()))
                        .unwrap_or_default();
                    node.insert("path".into(), name.clone().into());
                    trees.push((dir.join(name), tree));
                }
                (Some("array" | "tensor"), _, Some(array)) => {
                    let key = if path.is_empty() { "result" } else { path };
                    node.extend([("path".into(), ARRAYS.into()), ("key".into(), key.into())]);
                    named_arrays.push((key.to_owned(), array));
                }
                _ => {}
            }
            described(node)
        });
        let arrays_file = (!named_arrays.is_empty()).then(|| dir.join(ARRAYS));
        let paths = [dir.join(RESULT)].into_iter().chain(arrays_file.clone());
        let paths: Vec<_> = paths.chain(trees.iter().map(|(path, _)| path.clone())).collect();
        refuse_existing(&paths)?;
        fs_err::create_dir_all(dir)?;
        trees.iter().try_for_each(|(path, tree)| self.blobs.lay_out(tree, path, false, 0o644))?;
        arrays_file.map_or(Ok(()), |path| self.write_arrays(&named_arrays, &blobs, &path))?;
        writeln!(File::create_new(&paths[0])?, "{result:#}")?;
        Ok(paths)
    }

    fn write_arrays(&self, arrays: &[(String, &Array)], blobs: &[Blob], path: &Path) -> io::Result<()> {
        let mut file =
            begin_safetensors(path, arrays.iter().map(|(name, array)| (name.as_str(), &array.layout)))?;
        for (_, array) in arrays {
            let mut blob = self.blobs.open(blobs.get(array.blob).ok_or(io::ErrorKind::InvalidData)?)?;
            blob.seek(SeekFrom::Start(array.start))?;
            io::copy(&mut blob.file_mut().take(array.layout.size), file.file_mut())?;
        }
        Ok(())
    }
}
