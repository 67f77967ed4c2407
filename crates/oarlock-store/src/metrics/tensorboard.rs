//! Curves as TensorBoard's event files: TFRecords of the `Event` message in its `event.proto`.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use oarlock_types::short_job_id;
use prost::Message;

use super::Curve;
use crate::JobView;

#[derive(Message)]
struct Event {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(uint64, tag = 2)]
    step: u64,
    #[prost(string, optional, tag = 3)]
    file_version: Option<String>,
    #[prost(message, tag = 5)]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, tag = 1)]
    value: Option<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = 1)]
    tag: String,
    #[prost(float, optional, tag = 2)]
    simple_value: Option<f32>,
}

fn write_record(out: &mut impl Write, event: &Event) -> io::Result<()> {
    let masked =
        |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let data = event.encode_to_vec();
    let len = (data.len() as u64).to_le_bytes();
    [&len[..], &masked(&len), &data, &masked(&data)].iter().try_for_each(|part| out.write_all(part))
}

/// Gives each job's rank a directory, which TensorBoard calls a run, and returns those. It replaces an earlier export.
pub fn write_tensorboard<'a>(
    dir: &Path,
    curves: impl Iterator<Item = (&'a JobView, Curve<'a>)>,
) -> io::Result<Vec<PathBuf>> {
    let mut homes = std::collections::BTreeSet::new();
    for (job, Curve { name, rank, points }) in curves {
        let task: String =
            job.task.chars().take(50).map(|c| if c.is_alphanumeric() { c } else { '_' }).collect();
        let suffix = if rank > 0 { format!("-rank{rank}") } else { String::new() };
        let home = dir.join(format!("{task}-{}{suffix}", short_job_id(&job.id)));
        let is_new = homes.insert(home.clone());
        fs_err::create_dir_all(&home)?;
        let mut options = fs_err::OpenOptions::new();
        options.create(true).write(true).truncate(is_new).append(!is_new);
        let mut out = BufWriter::new(options.open(home.join("events.out.tfevents.0.oarlock"))?);
        if is_new {
            write_record(
                &mut out,
                &Event { file_version: Some("brain.Event:2".into()), ..Event::default() },
            )?;
        }
        for point in points {
            let value = Some(Scalar { tag: name.into(), simple_value: Some(point.value as f32) });
            let (wall_time, summary) = (point.micros as f64 / 1e6, Some(Summary { value }));
            write_record(&mut out, &Event { wall_time, step: point.step, file_version: None, summary })?;
        }
        out.flush()?;
    }
    Ok(homes.into_iter().collect())
}
