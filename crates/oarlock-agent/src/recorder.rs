//! Writes the job's journal on a thread of its own, so that a slow store holds nothing up.

use jiff::Timestamp;
use oarlock_store::Journal;
use oarlock_types::Event;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

pub(crate) struct Recorder {
    events: mpsc::UnboundedSender<(Timestamp, Event)>,
    writer: JoinHandle<std::io::Result<()>>,
}

impl Recorder {
    pub(crate) fn new(mut journal: Journal) -> Self {
        let (events, mut queue) = mpsc::unbounded_channel();
        let writer = tokio::task::spawn_blocking(move || {
            let mut last = Ok(());
            while let Some((time, event)) = queue.blocking_recv() {
                last = journal.append(time, event);
            }
            last
        });
        Self { events, writer }
    }

    pub(crate) fn record(&self, event: Event) {
        self.events.send((Timestamp::now(), event)).ok();
    }

    /// Fails if any event is still unwritten.
    pub(crate) async fn close(self) -> std::io::Result<()> {
        drop(self.events);
        self.writer.await?
    }
}
