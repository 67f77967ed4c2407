//! One process's events for one run, as lines of JSON. A thread writes them, so a slow store holds nothing up.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use oarlock_types::{Beginning, Event, split_job_id};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::Run;
use crate::objects::Appender;
use crate::run::{HEARTBEATS, JOURNALS};

/// So that a job's outcome still fits when its own checkpoints or logs have filled the disk.
const RESERVE: u64 = 256 << 10;
/// For readers on other machines, who cannot see this process.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) time: Timestamp,
    /// Its id, without the run's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) job: Option<String>,
    #[serde(flatten)]
    pub(crate) event: Event,
}

type Receipt = oneshot::Sender<io::Result<()>>;

enum Request {
    Append(Vec<u8>),
    Store { last: bool, receipt: Receipt },
}

pub struct Journal {
    requests: mpsc::Sender<Request>,
}

impl Journal {
    pub fn open(run: &Run, generation: u32) -> Self {
        let (requests, queue) = mpsc::channel();
        let name = crate::unique_name().unwrap_or_default();
        let writer = Writer { run: run.clone(), name, file: None, unwritten: Vec::new() };
        std::thread::spawn(move || writer.serve(&queue));
        let journal = Self { requests };
        journal.record(None, Event::Opened { writer: oarlock_os::this_process().clone(), generation });
        journal
    }

    /// The first of a launched script's run.
    pub fn begin_script(run: &Run, name: &str, retries: u32) -> Self {
        let journal = Self::open(run, 0);
        journal.record(
            None,
            Event::Began(Box::new(Beginning { name: name.into(), is_job: true, ..Beginning::default() })),
        );
        let call =
            Event::Called { task: name.into(), retries, parent: None, inputs: None, after: Vec::new() };
        journal.record(Some(&run.id.script_job()), call);
        journal
    }

    pub fn record(&self, job: Option<&str>, event: Event) {
        let job = job.map(|id| split_job_id(id).1.into());
        if let Ok(mut line) = serde_json::to_vec(&Entry { time: Timestamp::now(), job, event }) {
            line.push(b'\n');
            self.requests.send(Request::Append(line)).ok();
        }
    }

    /// Answers once others can read all that was recorded.
    pub fn stored(&self) -> oneshot::Receiver<io::Result<()>> {
        self.ask(false)
    }

    /// Answers once all that was recorded is durable. Nothing later is kept.
    pub fn close(&self) -> oneshot::Receiver<io::Result<()>> {
        self.ask(true)
    }

    fn ask(&self, last: bool) -> oneshot::Receiver<io::Result<()>> {
        let (receipt, answer) = oneshot::channel();
        self.requests.send(Request::Store { last, receipt }).ok();
        answer
    }
}

struct Writer {
    run: Run,
    name: String,
    file: Option<Box<dyn Appender>>,
    /// After an error, events wait here for the next try.
    unwritten: Vec<u8>,
}

impl Writer {
    fn serve(mut self, requests: &mpsc::Receiver<Request>) {
        let (mut write_at, mut beat_at) = (Instant::now(), Instant::now() + HEARTBEAT);
        loop {
            let due = if self.unwritten.is_empty() { beat_at } else { write_at.min(beat_at) };
            match requests.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(Request::Append(line)) => self.unwritten.extend(line),
                Ok(Request::Store { last: false, receipt }) => _ = receipt.send(self.write().map(drop)),
                Ok(Request::Store { last: true, receipt }) => return drop(receipt.send(self.finish())),
                Err(RecvTimeoutError::Disconnected) => return drop(self.finish()),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if !self.unwritten.is_empty() && Instant::now() >= write_at {
                let pause = self
                    .write()
                    .map_or(Duration::from_secs(1), |file| file.pause().min(Duration::from_secs(1)));
                write_at = Instant::now() + pause;
            }
            if Instant::now() >= beat_at {
                self.run.objects().put(&self.run.key(&format!("{HEARTBEATS}/{}", self.name)), b"").ok();
                beat_at = Instant::now() + HEARTBEAT;
            }
        }
    }

    fn write(&mut self) -> io::Result<&mut Box<dyn Appender>> {
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                let file = none.insert(
                    self.run.objects().append_to(&self.run.key(&format!("{JOURNALS}/{}", self.name)))?,
                );
                file.reserve(RESERVE);
                file
            }
        };
        file.append(&self.unwritten)?;
        self.unwritten.clear();
        Ok(file)
    }

    fn finish(&mut self) -> io::Result<()> {
        self.write()?.finish()
    }
}
