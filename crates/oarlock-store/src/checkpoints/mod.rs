//! One `Checkpointer`'s checkpoints, in a directory or a bucket. `docs/store.md` has the format.

mod export;
mod home;

use std::io::{self, BufRead, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use jiff::Timestamp;
use oarlock_types::{Manifest, Part, Place, Snapshot};
use serde::Serialize;
use twox_hash::XxHash3_128;

use self::home::Home;
use crate::objects::absent_is_none;
use crate::threads::{join, side_by_side, try_side_by_side};

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const WRITERS: &str = "checkpoint-writers";

pub struct Shelf {
    pub place: Place,
    home: Home,
    /// Its number among the writers that this place has had.
    writer: OnceLock<u64>,
}

#[derive(Serialize)]
struct Listed {
    index: u64,
    name: String,
    /// `None` where it was never committed, or is damaged.
    manifest: Option<Manifest>,
    damage: Option<String>,
}

/// A part that has been checked. The path works on this machine, for as long as this lasts.
pub struct Fetched {
    pub path: PathBuf,
    _copy: Option<std::fs::File>,
}

fn name_of(index: u64) -> String {
    format!("checkpoint-{index:08}")
}

fn checksum(file: &fs_err::File) -> io::Result<String> {
    let (mut reader, mut hasher) = (io::BufReader::with_capacity(1 << 20, file), XxHash3_128::new());
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hasher.write(bytes);
        let len = bytes.len();
        reader.consume(len);
    }
    Ok(format!("{:032x}", hasher.finish_128()))
}

fn damaged<T>(problem: String) -> io::Result<T> {
    Err(io::Error::new(ErrorKind::InvalidData, problem))
}

impl Shelf {
    /// A directory, or an `s3://` URL.
    pub fn at(path: &str) -> io::Result<Self> {
        let place = crate::location::parse_place(path.as_ref(), "".as_ref()).map_err(io::Error::other)?;
        Ok(Self { home: Home::open(&place)?, place, writer: OnceLock::new() })
    }

    /// A series is otherwise a number among a job's own.
    pub fn is_path(series: &str) -> bool {
        series.parse::<u32>().is_err()
    }

    pub(crate) fn in_store(store: &crate::Store, key: &str) -> Self {
        let home = match &store.bucket {
            Some(bucket) => Home::Bucket(bucket.below(key)),
            None => Home::directory(store.location.local.join(key)),
        };
        Self { place: store.location.place.join(key), home, writer: OnceLock::new() }
    }

    /// From here on, whoever wrote here before can commit nothing.
    pub fn claim(&self) -> io::Result<u64> {
        let writers = self.home.below(WRITERS);
        while self.writer.get().is_none() {
            let known = writers.objects().list("")?;
            let next = known
                .iter()
                .filter_map(|each| each.name.parse::<u64>().ok())
                .max()
                .map_or(0, |last| last + 1);
            if writers.create(&next.to_string(), crate::unique_name()?.as_bytes())? {
                self.writer.set(next).ok();
            }
        }
        Ok(self.writer.get().copied().unwrap_or_default())
    }

    /// What a `Checkpointer` chooses from.
    pub fn listing(&self) -> io::Result<serde_json::Value> {
        Ok(serde_json::json!({"place": self.place.to_string(), "checkpoints": self.list()?}))
    }

    /// Newest first.
    fn list(&self) -> io::Result<Vec<Listed>> {
        let index =
            |name: &String| name.strip_prefix("checkpoint-")?.parse().ok().filter(|at| name_of(*at) == *name);
        let mut indexes: Vec<u64> = self.home.objects().directories("")?.iter().filter_map(index).collect();
        indexes.sort_unstable_by(|a, b| b.cmp(a));
        try_side_by_side(self.home.objects().width(), &indexes, |index| self.describe(*index))
    }

    fn describe(&self, index: u64) -> io::Result<Listed> {
        let mut listed = Listed { index, name: name_of(index), manifest: None, damage: None };
        let Some(bytes) = self.home.below(&listed.name).objects().get(MANIFEST)? else { return Ok(listed) };
        let format =
            serde_json::from_slice::<serde_json::Value>(&bytes).ok().and_then(|any| any["format"].as_u64());
        if let Some(format) = format.filter(|format| *format > FORMAT.into()) {
            let found = self.place.join(&listed.name);
            return Err(io::Error::other(format!(
                "{found} has format {format}, and this Oarlock reads {FORMAT}; upgrade Oarlock"
            )));
        }
        let is_whole = |manifest: &Manifest| {
            let is_in_place = |(rank, part): (u32, &Part)| part.rank == rank && !part.file.contains('/');
            manifest.index == index
                && !manifest.parts.is_empty()
                && (0..).zip(&manifest.parts).all(is_in_place)
        };
        listed.manifest = serde_json::from_slice(&bytes).ok().filter(is_whole);
        listed.damage = listed.manifest.is_none().then(|| format!("its {MANIFEST} is damaged"));
        Ok(listed)
    }

    /// `bytes` is a safetensors file, and begins a mapping. It is durable when this returns.
    pub fn write(&self, index: u64, rank: u32, bytes: &[u8]) -> io::Result<Part> {
        // A writer that was cut off may be writing the same index.
        let file = format!("rank-{rank:05}.{:.8}.safetensors", crate::unique_name()?);
        let (hash, written) = std::thread::scope(|scope| {
            let written = scope.spawn(|| self.home.below(&name_of(index)).write(&file, bytes));
            (XxHash3_128::oneshot(bytes), join(written))
        });
        written?;
        Ok(Part { rank, file, size: bytes.len() as u64, xxh128: format!("{hash:032x}") })
    }

    /// Makes written parts a checkpoint.
    pub fn commit(
        &self,
        snapshot: &Snapshot,
        origin: Option<String>,
        mut parts: Vec<Part>,
    ) -> io::Result<()> {
        let Snapshot { index, step, world_size, .. } = *snapshot;
        let home = self.home.below(&name_of(index));
        parts.sort_by_key(|part| part.rank);
        if !parts.iter().map(|part| part.rank).eq(0..world_size) {
            return damaged("the ranks did not all save it".into());
        }
        let sizes = side_by_side(home.objects().width(), &parts, |part| home.size(&part.file));
        for (part, size) in parts.iter().zip(sizes) {
            if size? != Some(part.size) {
                return damaged(format!(
                    "rank {}'s part is not there; all nodes must share {}",
                    part.rank, self.place
                ));
            }
        }
        let manifest = Manifest { format: FORMAT, index, step, created: Timestamp::now(), origin, parts };
        let is_replaced = self.home.below(WRITERS).objects().get(&(self.claim()? + 1).to_string())?.is_some();
        if is_replaced || !home.create(MANIFEST, &serde_json::to_vec_pretty(&manifest)?)? {
            return Err(io::Error::other(format!(
                "another run or coordinator has taken {} over",
                self.place
            )));
        }
        Ok(())
    }

    /// Leaves the `keep` newest checkpoints up to `index`, which is durable. What failed writes left goes too.
    pub fn prune(&self, index: u64, keep: u32) -> io::Result<()> {
        let mut kept = 0;
        for old in self.list()?.iter().filter(|each| each.index <= index) {
            if old.manifest.is_some() && kept < keep {
                kept += 1;
            } else {
                self.discard(old.index)?;
            }
        }
        Ok(())
    }

    fn discard(&self, index: u64) -> io::Result<()> {
        self.home.below(&name_of(index)).objects().delete(&[MANIFEST.into()])?;
        self.home.objects().delete_below(&name_of(index))
    }

    /// Removes what a failed write has left, which may be what fills the disk.
    pub fn abandon(&self, index: u64, parts: &[Part]) -> io::Result<()> {
        let home = self.home.below(&name_of(index));
        // A commit whose answer was lost may have succeeded.
        let committed = self.describe(index)?.manifest.map(|manifest| manifest.parts).unwrap_or_default();
        let files = parts.iter().filter(|part| !committed.contains(part)).map(|part| part.file.clone());
        home.objects().delete(&files.collect::<Vec<_>>())
    }

    /// The error is `InvalidData` if the checkpoint is damaged. A bucket's part is copied into `scratch`.
    pub fn fetch(&self, index: u64, part: &Part, scratch: &Path) -> io::Result<Fetched> {
        let fetched = self.home.below(&name_of(index)).fetch(&part.file, scratch)?;
        let file =
            fetched.as_ref().map(|fetched| absent_is_none(fs_err::File::open(&fetched.path))).transpose()?;
        let Some((fetched, file)) = fetched.zip(file.flatten()) else {
            return damaged(format!("{} is missing", part.file));
        };
        match file.metadata()?.len() {
            size if size != part.size => {
                damaged(format!("{} has {size} of its {} bytes", part.file, part.size))
            }
            _ if checksum(&file)? != part.xxh128 => {
                damaged(format!("{} does not match its checksum", part.file))
            }
            _ => Ok(fetched),
        }
    }
}
