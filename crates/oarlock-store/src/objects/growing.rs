//! Files that have one writer and only grow. Each is a row of segments `NAME.OFFSET`: a directory
//! appends to the first, and a bucket, which cannot append, gets a new one for each write.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::time::Duration;

use super::Objects;
use crate::threads::try_side_by_side;

pub(crate) trait Appender: Send {
    /// Stores all of these bytes, or none.
    fn append(&mut self, bytes: &[u8]) -> io::Result<()>;
    /// How long to gather bytes after a write, unless somebody waits for them.
    fn pause(&self) -> Duration;
    /// Sets space aside, so that the next bytes fit on a disk that has since filled up.
    fn reserve(&mut self, _bytes: u64) {}
    /// Gives back reserved space and makes the file durable.
    fn finish(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn segment(name: &str, offset: u64) -> String {
    format!("{name}.{offset}")
}

/// One such file, as it was when it was listed.
pub(crate) struct Growing {
    /// The key, without an offset.
    pub(crate) key: String,
    segments: Vec<Range<u64>>,
}

impl Growing {
    /// By their names below `prefix`.
    pub(crate) fn list(objects: &dyn Objects, prefix: &str) -> io::Result<BTreeMap<String, Self>> {
        let mut files = BTreeMap::new();
        for listed in objects.list(prefix)? {
            if let Some((name, offset)) = listed.name.rsplit_once('.')
                && let Ok(offset) = offset.parse::<u64>()
            {
                let new = || Self { key: format!("{prefix}/{name}"), segments: Vec::new() };
                files.entry(name.to_owned()).or_insert_with(new).segments.push(offset..offset + listed.size);
            }
        }
        files.values_mut().for_each(|file| file.segments.sort_by_key(|segment| segment.start));
        Ok(files)
    }

    pub(crate) fn len(&self) -> u64 {
        self.segments.last().map_or(0, |last| last.end)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = String> {
        self.segments.iter().map(|range| segment(&self.key, range.start))
    }

    /// Up to `most` bytes from `offset` on. It stops at a segment that the listing missed.
    pub(crate) fn read(&self, objects: &dyn Objects, offset: u64, most: u64) -> io::Result<Vec<u8>> {
        let (mut at, end, mut pieces) = (offset, offset.saturating_add(most), Vec::new());
        for range in &self.segments[self.segments.partition_point(|range| range.end <= offset)..] {
            if !range.contains(&at) || at == end {
                break;
            }
            let until = range.end.min(end);
            pieces.push((segment(&self.key, range.start), at - range.start..until - range.start));
            at = until;
        }
        let read = |(key, range): &(String, Range<u64>)| objects.get_range(key, range.clone());
        Ok(try_side_by_side(objects.width(), &pieces, read)?.concat())
    }
}
