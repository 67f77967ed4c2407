//! One script, with one job or an array of them: its files, its start, and the showing of its output.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use fs_err::File;
use fs_err::os::unix::fs::OpenOptionsExt;
use oarlock_backends::slurm::{self, BOARD, Submission, Work};
use oarlock_os::off_loop;
use oarlock_types::{ChunkKind, Queued, SlurmJob, Stream, split_job_id, variables};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::{Dispatcher, Site, SlurmVenue};
use crate::Error;
use crate::cluster::follow::pause;
use crate::cluster::{Cargo, Errand, Seat};
use crate::display::Live;

const EXTENSIONS: [&str; 2] = ["out", "err"];
/// What an allocation or a step has set for `srun` to read, and that would contradict our options.
const OF_OTHER_STEPS: [&str; 4] = ["SLURM_CPU_BIND", "SLURM_GPUS", "SLURM_TRES_", "SLURM_NTASKS_PER_GPU"];
const MOST_AT_ONCE: u64 = 1 << 20;

impl Errand {
    /// They can be elements of one array.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        (&self.run.id, self.generation, &self.needs, &self.directory)
            == (&other.run.id, other.generation, &other.needs, &other.directory)
    }

    pub(super) fn script_file(&self) -> PathBuf {
        let name = if matches!(self.cargo, Cargo::Drive) { "workflow" } else { split_job_id(&self.job).1 };
        self.run.batch_directory(self.generation).join(format!("{name}.sh"))
    }
}

/// It may hold a task's `env` or a script's arguments.
pub(crate) fn private(path: &Path) -> io::Result<File> {
    fs_err::OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// Blocks. Returns a seat for each errand.
pub(super) fn start(venue: &SlurmVenue, python: &Path, errands: &[Errand]) -> Result<Vec<Seat>, Error> {
    let [first, ..] = errands else { return Ok(Vec::new()) };
    let (file, tasks) = (first.script_file(), first.script_file().with_extension("json"));
    fs_err::create_dir_all(first.run.batch_directory(first.generation))?;
    let work = match &first.cargo {
        Cargo::Task(_) => {
            let mut lines = io::BufWriter::new(private(&tasks)?);
            for errand in errands {
                if let Cargo::Task(commission) = &errand.cargo {
                    serde_json::to_writer(&mut lines, commission).map_err(io::Error::from)?;
                    writeln!(lines)?;
                }
            }
            lines.flush().map(|()| Work::Tasks(&tasks, errands.len()))?
        }
        Cargo::Launch(args, _) => Work::Launch(args),
        Cargo::Drive => Work::Drive,
    };
    let site = Site { directory: &first.directory, store: &first.run.store.location, python };
    let script = venue.script(&first.needs, work, &site)?;
    private(&file)?.write_all(script.as_bytes())?;
    if first.is_preview {
        let mut script = Some(script);
        return Ok(errands.iter().map(|_| Seat::Preview(script.take())).collect());
    }
    // Made here, so that NFS has not noted their absence.
    let [output, errors] = EXTENSIONS.map(|extension| private(&file.with_extension(extension)));
    let run = OsString::from(format!("--run={}", first.run.name()));
    if venue.allocation.is_some() {
        let mut bash = Command::new("bash");
        bash.arg(&file).arg(run).process_group(0).stdin(Stdio::null()).env_remove(variables::DETACHED);
        std::env::vars_os()
            .filter(|(name, _)| {
                OF_OTHER_STEPS.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
            })
            .for_each(|(name, _)| _ = bash.env_remove(name));
        return Ok(vec![Seat::Child(bash.stdout(output?.into_file()).stderr(errors?.into_file()).spawn()?)]);
    }
    let whole = slurm::submit(Submission { profile: &venue.profile, script: &file, args: &[&run] }).map_err(
        |error| {
            // An `sbatch` that timed out may have queued it all the same, and then its steward is to find nothing to do.
            match first.cargo {
                Cargo::Task(_) => drop(std::fs::remove_file(&tasks)),
                _ => drop(first.run.cancel(first.generation, &first.job)),
            }
            Error::Refused(format!("Slurm did not take {}: {error}", first.needs.name))
        },
    )?;
    let seat = |index| {
        let id = if errands.len() > 1 { format!("{}_{index}", whole.id) } else { whole.id.clone() };
        let queued = SlurmJob { id, ..whole.clone() };
        BOARD.expect(&queued);
        Seat::Queue(Queued::Slurm(queued))
    };
    Ok((0..errands.len()).map(seat).collect())
}

pub(crate) struct Batch {
    pub(crate) script: PathBuf,
    dispatcher: Rc<Dispatcher>,
    /// Its jobs that have not ended.
    open: Cell<usize>,
    live: Rc<Live>,
    channel: usize,
    /// How far its two files have been shown, and when that was.
    shown: Mutex<([u64; 2], Instant)>,
}

impl Batch {
    pub(super) fn new(script: PathBuf, jobs: usize, dispatcher: Rc<Dispatcher>) -> Rc<Self> {
        let live = dispatcher.live.clone();
        let (channel, shown) = (live.new_channel(), Mutex::new(([0; 2], Instant::now())));
        let batch = Rc::new(Self { script, open: Cell::new(jobs), dispatcher, live, channel, shown });
        let (weak, began) = (Rc::downgrade(&batch), Instant::now());
        tokio::task::spawn_local(async move {
            while let Some(batch) = weak.upgrade() {
                batch.show().await;
                drop(batch);
                tokio::time::sleep(pause(began.elapsed()).min(Duration::from_millis(500))).await;
            }
        });
        batch
    }

    /// All that its jobs have written so far.
    async fn show(&self) {
        let asked = Instant::now();
        let mut shown = self.shown.lock().await;
        if shown.1 > asked {
            return;
        }
        shown.1 = Instant::now();
        for (stream, offset) in Stream::BOTH.into_iter().zip(&mut shown.0) {
            loop {
                let (path, from) = (self.script.with_extension(EXTENSIONS[stream as usize]), *offset);
                // Opened each time, since only that makes NFS look for more.
                let read = move || {
                    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
                    file.seek(SeekFrom::Start(from))?;
                    file.take(MOST_AT_ONCE).read_to_end(&mut bytes).map(|_| bytes)
                };
                let bytes = off_loop(read).await.unwrap_or_default();
                let count = bytes.len() as u64;
                if count > 0 {
                    *offset += count;
                    self.live.relay(self.channel, stream, ChunkKind::Data, bytes).await;
                }
                if count < MOST_AT_ONCE {
                    break;
                }
            }
        }
    }

    /// The script and Slurm's messages stay. The store has the ranks' output.
    pub(crate) async fn job_ended(&self) {
        self.show().await;
        self.dispatcher.job_ended();
        self.open.update(|open| open - 1);
        if self.open.get() == 0 {
            for stream in Stream::BOTH {
                self.live.relay(self.channel, stream, ChunkKind::End, Vec::new()).await;
            }
            self.live.relay(self.channel, Stream::Stdout, ChunkKind::Done, Vec::new()).await;
            let spent = ["json", "out"].map(|extension| self.script.with_extension(extension));
            off_loop(move || spent.map(|file| std::fs::remove_file(file).ok())).await;
        }
    }
}
