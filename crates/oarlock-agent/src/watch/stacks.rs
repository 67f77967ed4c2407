//! A rank's Python stacks, as `faulthandler` writes them into a file that the rank keeps for that.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use oarlock_types::Signal;

const DUMP: &str = "/memfd:oarlock-stacks";
/// SIGRTMIN+7, for which `oarlock._rank.watcher` has registered it.
const DUMP_NOW: Signal = Signal(41);
const LONGEST: u64 = 256 << 10;
const MOST_FRAMES: usize = 40;
/// A thread other than the main one that is here has nothing to do.
const IDLE_IN: [&str; 5] =
    ["/threading.py", "/selectors.py", "/queue.py", "/futures/thread.py", "/oarlock/_rank/"];

pub(super) struct Dump {
    pid: i32,
    file: File,
}

impl Dump {
    /// `None` for a rank that is not Python, which the signal would kill.
    pub(super) fn emptied(pid: i32) -> Option<Self> {
        let mut fds = std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten().map(|entry| entry.path());
        let path =
            fds.find(|fd| fd.read_link().is_ok_and(|target| target.to_string_lossy().starts_with(DUMP)))?;
        Some(Self { pid, file: File::options().read(true).write(true).truncate(true).open(path).ok()? })
    }

    /// Needs no GIL.
    pub(super) async fn force(&self) {
        if !oarlock_os::has_handler(self.pid, DUMP_NOW) || !oarlock_os::send_signal(self.pid, DUMP_NOW) {
            return;
        }
        let mut size = 0;
        for _ in 0..20 {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let before = std::mem::replace(&mut size, self.file.metadata().map_or(0, |about| about.len()));
            if size > 0 && size == before {
                return;
            }
        }
    }

    pub(super) fn read(&self) -> String {
        let mut bytes = Vec::new();
        (&self.file).take(LONGEST).read_to_end(&mut bytes).ok();
        tidy(&String::from_utf8_lossy(&bytes))
    }
}

/// The dump has the main thread last, and the latest call first.
fn tidy(dump: &str) -> String {
    let threads = dump.trim_end().rsplit("\n\n").enumerate().filter_map(|(number, thread)| {
        let frames = || thread.lines().filter(|line| line.starts_with("  File "));
        let top = frames().next()?;
        if number > 0 && IDLE_IN.iter().any(|place| top.contains(place)) {
            return None;
        }
        let is_ours = |frame: &&str| {
            frame.contains("/oarlock/_rank/") || frame.contains("\"<string>\", line 1 in <module>")
        };
        let mut frames: Vec<_> = frames().filter(|frame| !is_ours(frame)).collect();
        if frames.len() > MOST_FRAMES {
            frames.splice(MOST_FRAMES / 2..frames.len() - MOST_FRAMES / 2, ["  ..."]);
        }
        frames.extend((number > 0).then_some("  Another thread:"));
        frames.reverse();
        Some(frames.join("\n"))
    });
    threads.collect::<Vec<_>>().join("\n\n")
}
