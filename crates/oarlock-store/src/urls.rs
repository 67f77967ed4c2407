//! A `File` or `Dir` that is an `s3://` URL, in any bucket.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use fs_err::File;
use oarlock_types::{Blob, Place};
use object_store::ObjectMeta;

use crate::blobs::{MOST_FILES, TreeFile};
use crate::objects::{Bucket, Objects};
use crate::threads::try_side_by_side;
use crate::values::{LARGE, LARGE_AT_ONCE};
use crate::{Hash, Owner, Store, Tree};

pub(crate) const IMPORTS: &str = "imports";

impl Store {
    /// The objects that an `s3://` URL names, each with its path below it.
    fn look_up(&self, url: &str, is_dir: bool) -> io::Result<(Bucket, Vec<(String, ObjectMeta)>)> {
        let Ok(Place::S3 { bucket, prefix }) = crate::location::parse_place(url.as_ref(), Path::new("/"))
        else {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                format!("{url} is neither a path nor s3://BUCKET/KEY"),
            ));
        };
        let bucket = Bucket::open(&bucket, &prefix, self.progress.clone(), true)?;
        let mut objects = match is_dir {
            true => bucket.objects("")?,
            false => bucket.about("")?.map(|object| (String::new(), object)).into_iter().collect(),
        };
        // Consoles mark a folder with an empty object of its name.
        let names = objects.iter().flat_map(|(name, _)| Path::new(name).ancestors().skip(1));
        let folders: BTreeSet<_> = names.map(Path::to_owned).collect();
        objects.retain(|(name, object)| object.size > 0 || !folders.contains(Path::new(name)));
        objects.sort_by(|a, b| a.0.cmp(&b.0));
        match objects.len() {
            0 => Err(io::Error::new(ErrorKind::NotFound, format!("{url} does not exist"))),
            count if count > MOST_FILES => {
                Err(io::Error::other(format!("{url} holds more than {MOST_FILES} files")))
            }
            _ => Ok((bucket, objects)),
        }
    }

    /// Of the sizes and times, or versions, of data that is not copied.
    pub fn stamp(&self, location: &str, is_dir: bool) -> io::Result<String> {
        if !location.contains("://") {
            return self.blobs.stamp(location.as_ref(), is_dir);
        }
        let objects = self.look_up(location, is_dir)?.1;
        let versions: Vec<_> =
            objects.iter().map(|(name, it)| (name, it.size, &it.e_tag, &it.version)).collect();
        Ok(blake3::hash(&serde_json::to_vec(&versions)?).to_string())
    }

    /// Copies what an `s3://` URL names into this machine's blobs.
    pub fn import(&self, owner: &Owner, url: &str, is_dir: bool) -> io::Result<Tree> {
        let (bucket, objects) = self.look_up(url, is_dir)?;
        let width = if objects.iter().any(|(_, object)| object.size > LARGE) {
            LARGE_AT_ONCE
        } else {
            bucket.width()
        };
        let found = try_side_by_side(width, &objects, |(path, object)| {
            // A listing drops the slash with which an empty folder's marker ends.
            if object.size == 0 && bucket.about(path)?.is_none() {
                return Ok(Err(PathBuf::from(path)));
            }
            let blob = self.download_once(owner, &bucket, &format!("{url} {path}"), object)?;
            Ok(Ok(TreeFile { path: path.clone(), blob, executable: false }))
        })?;
        let files: Vec<_> = found.iter().flatten().cloned().collect();
        let folders =
            found.iter().filter_map(|each| each.as_ref().err()).flat_map(|folder| folder.ancestors());
        let parents = files.iter().flat_map(|file| Path::new(&file.path).ancestors().skip(1)).chain(folders);
        let directories: BTreeSet<_> = parents.map(|dir| dir.to_string_lossy().into_owned()).collect();
        let name = url.trim_end_matches('/').rsplit('/').next().unwrap_or_default().into();
        Ok(Tree { name, files, directories: is_dir.then(|| directories.into_iter().collect()) })
    }

    /// This machine remembers which blob each version of an object is.
    fn download_once(
        &self,
        owner: &Owner,
        bucket: &Bucket,
        name: &str,
        object: &ObjectMeta,
    ) -> io::Result<Blob> {
        let version = serde_json::to_vec(&(name, object.size, &object.e_tag, &object.version))?;
        let note = format!("{IMPORTS}/{}", blake3::hash(&version));
        let known =
            self.blobs.directory.get(&note)?.and_then(|bytes| serde_json::from_slice::<Blob>(&bytes).ok());
        if let Some(blob) = known.filter(|_| object.e_tag.is_some())
            && self.blobs.pin(owner, [&blob]).and_then(|()| self.blobs.has(&blob))?
        {
            return Ok(blob);
        }
        let mut file = self.blobs.directory.begin()?;
        bucket.download(object, &mut file)?;
        let blob = Hash::of_file(&File::open(file.path())?)?;
        self.blobs.pin(owner, [&blob])?;
        self.blobs.adopt(file, &blob)?;
        self.blobs.directory.put(&note, &serde_json::to_vec(&blob)?).map(|()| blob)
    }
}
