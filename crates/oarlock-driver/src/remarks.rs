//! Oarlock's own messages about a job, in its log: a pod's submitter has nothing else to read.

use std::sync::mpsc;
use std::thread::JoinHandle;

use oarlock_store::{LogWriter, Run};
use oarlock_types::{ChunkHeader, ChunkKind, Source};

/// Dropping it waits until all are stored.
pub(crate) struct Remarks(Option<(mpsc::Sender<Vec<u8>>, JoinHandle<()>)>);

impl Remarks {
    pub(crate) fn new(run: &Run, job: &str) -> Self {
        let (mut log, (chunks, queue)) = (LogWriter::new(run, job), mpsc::channel::<Vec<u8>>());
        Self(Some((
            chunks,
            std::thread::spawn(move || queue.iter().for_each(|chunk| drop(log.append(&chunk)))),
        )))
    }

    pub(crate) fn add(&self, attempt: u32, message: &str) {
        let mut chunk = Vec::new();
        ChunkHeader::push(
            Source { attempt, ..Source::FIRST },
            ChunkKind::Remark,
            message.as_bytes(),
            &mut chunk,
        );
        self.0.as_ref().map(|(chunks, _)| chunks.send(chunk));
    }
}

impl Drop for Remarks {
    fn drop(&mut self) {
        if let Some((chunks, writer)) = self.0.take() {
            drop(chunks);
            writer.join().ok();
        }
    }
}
