//! BLAKE3 on several threads. They end with the call, since the process may fork afterwards.

use std::io;
use std::ops::Range;

use blake3::Hasher;
use blake3::hazmat::{self, ChainingValue, HasherExt, Mode};
use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use oarlock_types::Blob;

use crate::threads::join;

const WORTH_A_THREAD: u64 = 8 << 20;
const MOST_THREADS: usize = 8;
const READ_SIZE: u64 = 256 << 10;

type Feed<'a> = &'a (dyn Fn(Range<u64>, &mut Hasher) -> io::Result<()> + Sync);

pub struct Hash;

impl Hash {
    /// Of the parts, one after the other.
    pub fn of_parts(parts: &[&[u8]]) -> io::Result<Blob> {
        hash(parts.iter().map(|part| part.len() as u64).sum(), &|range, hasher| {
            let mut start = 0;
            for part in parts {
                let within = |at: u64| at.saturating_sub(start).min(part.len() as u64) as usize;
                hasher.update(&part[within(range.start)..within(range.end)]);
                start += part.len() as u64;
            }
            Ok(())
        })
    }

    /// Reads rather than maps the file, which keeps it out of this process's memory.
    pub(crate) fn of_file(file: &File) -> io::Result<Blob> {
        hash(file.metadata()?.len(), &|range, hasher| {
            let mut buffer = vec![0; READ_SIZE.min(range.end - range.start) as usize];
            range.clone().step_by(READ_SIZE as usize).try_for_each(|at| {
                let piece = &mut buffer[..READ_SIZE.min(range.end - at) as usize];
                file.read_exact_at(piece, at).map(|()| _ = hasher.update(piece))
            })
        })
    }
}

fn hash(size: u64, feed: Feed<'_>) -> io::Result<Blob> {
    let hash = if size < WORTH_A_THREAD {
        let mut hasher = Hasher::new();
        feed(0..size, &mut hasher)?;
        hasher.finalize()
    } else {
        let threads = std::thread::available_parallelism()?.get().min(MOST_THREADS);
        let (left, right) = halves(0..size, threads, feed)?;
        hazmat::merge_subtrees_root(&left, &right, Mode::Hash)
    };
    Ok(Blob { hash: hash.to_string(), size })
}

fn halves(range: Range<u64>, threads: usize, feed: Feed<'_>) -> io::Result<(ChainingValue, ChainingValue)> {
    let middle = range.start + hazmat::left_subtree_len(range.end - range.start);
    // The left side is a power of two, and may be nearly everything.
    let share =
        (threads as f64 * (middle - range.start) as f64 / (range.end - range.start) as f64).round() as usize;
    std::thread::scope(|scope| {
        let right = scope.spawn(|| subtree(middle..range.end, threads - share, feed));
        let left = subtree(range.start..middle, share, feed)?;
        Ok((left, join(right)?))
    })
}

fn subtree(range: Range<u64>, threads: usize, feed: Feed<'_>) -> io::Result<ChainingValue> {
    if threads > 1 && range.end - range.start >= WORTH_A_THREAD {
        let (left, right) = halves(range, threads, feed)?;
        return Ok(hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash));
    }
    let mut hasher = Hasher::new();
    feed(range.clone(), hasher.set_input_offset(range.start))?;
    Ok(hasher.finalize_non_root())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_and_parts_do_not_change_the_hash() {
        let mut bytes = vec![0; (20 << 20) + 77];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        for size in [0, 1, 8 << 20, (8 << 20) + 1, (16 << 20) + 80, bytes.len()] {
            let (head, rest) = bytes[..size].split_at(size.min(80));
            assert_eq!(Hash::of_parts(&[head, rest]).unwrap().hash, blake3::hash(&bytes[..size]).to_string());
        }
    }
}
