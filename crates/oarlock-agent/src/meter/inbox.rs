//! The file in memory to which a node's ranks append what they log. Its other half is `oarlock_data::Logbook`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use oarlock_types::lines::Lines;
use oarlock_types::{Logged, Point};
use rustix::fs::FallocateFlags;

const AT_ONCE: u64 = 256 << 10;

/// By attempt, rank and name.
type Curves = BTreeMap<(u32, u32, String), Vec<Point>>;

pub(super) struct Inbox {
    file: File,
    offset: u64,
    lines: Lines,
}

impl Inbox {
    pub(super) fn new() -> io::Result<Self> {
        let file = oarlock_os::memory_file("oarlock-metrics")?;
        Ok(Self { file, offset: 0, lines: Lines::default() })
    }

    pub(super) fn path(&self) -> PathBuf {
        oarlock_os::path_for_others(&self.file)
    }

    pub(super) fn len(&self) -> u64 {
        self.file.metadata().map_or(0, |about| about.len())
    }

    /// The next part of what lies before `end`, whose memory it frees.
    pub(super) fn take(&mut self, end: u64) -> Option<Curves> {
        let mut bytes = vec![0; end.checked_sub(self.offset).filter(|left| *left > 0)?.min(AT_ONCE) as usize];
        self.file.read_exact_at(&mut bytes, self.offset).ok()?;
        self.offset += bytes.len() as u64;
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&self.file, hole, 0, self.offset).ok();
        let mut curves = Curves::new();
        self.lines.push(&bytes, |line| {
            // The line of a rank that was killed while it wrote is no JSON.
            let logged = Some(line).filter(|line| !line.is_empty()).map(serde_json::from_slice);
            let Some(Ok(Logged { attempt, rank, micros, numbers })) = logged else { return };
            // A chunk has two bytes for its name's length, and one bad chunk spoils the job's metrics.
            let fits = |(name, ..): &(String, u64, u64)| name.len() <= usize::from(u16::MAX);
            for (name, step, bits) in numbers.into_iter().filter(fits) {
                let point = Point { step, micros, value: f64::from_bits(bits) };
                curves.entry((attempt, rank, name)).or_default().push(point);
            }
        });
        Some(curves)
    }
}
