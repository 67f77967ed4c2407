//! Shows the output of a run's pods, which comes through the store. One reading covers all of its jobs.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use oarlock_os::off_loop;
use oarlock_store::{Chunk, LogReader, Run};
use oarlock_types::{ChunkHeader, ChunkKind, JobSpec, Source, Stream, split_job_id};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::cluster::follow::pause;
use crate::display::Live;

/// Beyond this many jobs at once, their names would be all that the terminal shows.
const MOST_ANNOUNCED: usize = 10;

pub(super) struct Shown {
    /// All of them if `None`.
    ranks: Option<BTreeSet<u32>>,
    /// The log has those of earlier generations too.
    first_attempt: u32,
    label: Option<String>,
    prefix: String,
    channel: usize,
    labelled: HashSet<Source>,
}

impl Shown {
    pub(super) fn new(spec: &JobSpec, prefix: &str) -> Self {
        let (ranks, label, prefix) = (spec.output.ranks.clone(), spec.output.label.clone(), prefix.into());
        Self {
            ranks,
            first_attempt: spec.policy.first_attempt,
            label,
            prefix,
            channel: 0,
            labelled: HashSet::new(),
        }
    }
}

pub(super) struct Tail {
    live: Rc<Live>,
    /// By their ids without the run's.
    jobs: RefCell<HashMap<String, Shown>>,
    /// And when its latest reading began.
    reader: Mutex<(Option<LogReader>, Instant)>,
    last_added: Cell<Instant>,
}

impl Tail {
    pub(super) fn new(run: &Run, live: Rc<Live>) -> Rc<Self> {
        let (reader, last_added) =
            (Mutex::new((Some(LogReader::new(run, None)), Instant::now())), Instant::now().into());
        let tail = Rc::new(Self { live, jobs: RefCell::default(), reader, last_added });
        let weak = Rc::downgrade(&tail);
        tokio::task::spawn_local(async move {
            while let Some(tail) = weak.upgrade() {
                tail.show().await;
                let pause = pause(tail.last_added.get().elapsed()).max(Duration::from_millis(100));
                drop(tail);
                tokio::time::sleep(pause).await;
            }
        });
        tail
    }

    /// Returns whether the jobs are still few.
    pub(super) fn add(&self, job: &str, shown: Shown) -> bool {
        self.last_added.set(Instant::now());
        self.jobs
            .borrow_mut()
            .insert(split_job_id(job).1.into(), Shown { channel: self.live.new_channel(), ..shown });
        self.jobs.borrow().len() <= MOST_ANNOUNCED
    }

    /// All that is stored so far.
    async fn show(&self) {
        let asked = Instant::now();
        let mut state = self.reader.lock().await;
        let wanted =
            |(job, shown): (&String, &Shown)| (job.clone(), (shown.ranks.clone(), shown.first_attempt));
        let wanted: HashMap<_, _> = self.jobs.borrow().iter().map(wanted).collect();
        let is_due = state.1 <= asked && !wanted.is_empty();
        let Some(mut reader) = state.0.take_if(|_| is_due) else { return };
        let began = Instant::now();
        let (reader, chunks) = off_loop(move || {
            let mut chunks = Vec::new();
            let keep = |job: &str, chunk: Chunk| {
                let (ChunkHeader { source, kind, .. }, (ranks, first_attempt)) = (chunk.header, &wanted[job]);
                let is_shown =
                    kind == ChunkKind::Remark || ranks.as_ref().is_none_or(|it| it.contains(&source.rank));
                chunks
                    .extend((is_shown && source.attempt >= *first_attempt).then(|| (job.to_owned(), chunk)));
                Ok(())
            };
            reader.read_new_of(|job| wanted.contains_key(job), keep).ok();
            (reader, chunks)
        })
        .await;
        *state = (Some(reader), began);
        let chunks = chunks.into_iter().flat_map(|(job, chunk)| self.dressed(&job, chunk));
        self.live.relay_all(chunks.collect()).await;
    }

    /// With its job's channel, and after its label.
    fn dressed(&self, job: &str, mut chunk: Chunk) -> Vec<(usize, Chunk)> {
        let mut jobs = self.jobs.borrow_mut();
        let (Some(shown), header) = (jobs.get_mut(job), chunk.header) else { return Vec::new() };
        if header.kind == ChunkKind::Remark {
            chunk.bytes.splice(..0, shown.prefix.bytes());
        }
        let label = shown
            .label
            .as_ref()
            .filter(|_| header.kind == ChunkKind::Data && shown.labelled.insert(header.source));
        let label = label.map(|label| Chunk {
            header: ChunkHeader { kind: ChunkKind::Label, ..header },
            bytes: label.replace("${rank}", &header.source.rank.to_string()).into(),
        });
        label.into_iter().chain([chunk]).map(|chunk| (shown.channel, chunk)).collect()
    }

    pub(super) async fn finish(&self, job: &str) {
        self.show().await;
        let shown = self.jobs.borrow_mut().remove(split_job_id(job).1);
        if let Some(shown) = shown {
            self.live.relay(shown.channel, Stream::Stdout, ChunkKind::Done, Vec::new()).await;
        }
    }
}
