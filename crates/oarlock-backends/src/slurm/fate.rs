//! Why Slurm has ended a job, or is ending it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use oarlock_types::lines::last_lines;
use oarlock_types::{Failure, FailureKind, SlurmJob, Standing};

use super::OwnJob;
use super::commands::{answer, command};

const TAIL: u64 = 256 << 10;
const LAST_LINES: usize = 12;

#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    TimeLimit,
    Preempted,
    Requeued,
    NodeFailed(Option<String>),
    OutOfMemory(String),
    Cancelled,
}

/// The end of a job's standard error, from `offset` at the earliest.
fn tail(file: &Path, offset: u64) -> String {
    let read = || {
        let (mut file, mut bytes) = (File::open(Some(file).filter(|file| file.is_file())?).ok()?, Vec::new());
        file.seek(SeekFrom::Start(offset.max(file.metadata().ok()?.len().saturating_sub(TAIL)))).ok()?;
        file.take(TAIL).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy_owned(bytes))
    };
    read().unwrap_or_default()
}

pub fn last_words(file: &Path, offset: u64) -> String {
    last_lines(&tail(file, offset), LAST_LINES)
}

impl Fate {
    /// From the lines that Slurm writes into a job's own output. Other jobs of an array write there too.
    fn written(text: &str, id: &str) -> Option<Self> {
        let names = [format!("JOB {id} ON"), format!("STEP {id}."), format!("StepId={id}.")];
        let failed_node = || Some(text.rsplit_once("Node failure on ")?.1.split_whitespace().next()?.into());
        let its_own = text.lines().rev().filter(|line| names.iter().any(|name| line.contains(name)));
        let fates: Vec<_> = its_own
            .filter_map(|line| {
                let has = |words: &[&str]| words.iter().any(|word| line.contains(word));
                Some(match () {
                    () if has(&["DUE TO TIME LIMIT"]) => Self::TimeLimit,
                    () if has(&["DUE TO PREEMPTION"]) => Self::Preempted,
                    () if has(&["DUE TO JOB REQUEUE"]) => Self::Requeued,
                    () if has(&["DUE TO NODE FAILURE"]) => Self::NodeFailed(failed_node()),
                    () if has(&["oom-kill", "oom_kill", "exceeded memory limit"]) => {
                        Self::OutOfMemory(line.into())
                    }
                    () if has(&["CANCELLED AT"]) => Self::Cancelled,
                    () => return None,
                })
            })
            .collect();
        // Slurm calls a step that it kills for its memory cancelled too.
        fates.iter().find(|fate| **fate != Self::Cancelled).or(fates.first()).cloned()
    }

    /// Of an earlier run of the job, whose steward had no time to say.
    pub fn of_earlier(job: &OwnJob) -> Self {
        let text = tail(&job.place.errors, 0);
        let since_start = text.rsplit_once(&OwnJob::mark(&job.place.id)).map_or(&*text, |(_, rest)| rest);
        Self::written(since_start, &job.raw_id).unwrap_or(Self::NodeFailed(None))
    }

    /// `None` for a cancellation.
    pub fn failure(&self, id: &str) -> Option<Failure> {
        let job = format!("Slurm job {id}");
        Some(match self {
            Self::TimeLimit => Failure::new(FailureKind::Timeout, format!("{job} reached its time limit")),
            Self::Preempted => Failure::new(FailureKind::Preempted, format!("{job} was preempted")),
            Self::Requeued => {
                Failure::new(FailureKind::Preempted, format!("{job} was requeued from outside"))
            }
            Self::NodeFailed(Some(node)) => {
                Failure::of_node(FailureKind::NodeLost, node, &format!("of {job} failed"))
            }
            Self::NodeFailed(None) => Failure::new(FailureKind::NodeLost, format!("a node of {job} failed")),
            Self::OutOfMemory(words) => Failure {
                detail: format!(
                    "{words}\nAsk for more with Resources(memory=...), or `memory` in the profile."
                )
                .trim()
                .into(),
                ..Failure::new(FailureKind::Oom, format!("{job} ran out of memory"))
            },
            Self::Cancelled => return None,
        })
    }

    pub fn remark(id: &str) -> String {
        format!("Slurm job {id} was ended with scancel")
    }
}

impl OwnJob {
    /// Written where a requeued job starts again, since all its runs share one output file.
    pub fn mark(id: &str) -> String {
        format!("oarlock: Slurm job {id} goes on")
    }

    /// What Slurm is doing to this job. `offset` is where this stint's part of the output begins.
    pub fn verdict(&self, offset: u64) -> Verdict {
        let mut squeue = command("squeue");
        squeue.args([
            "--noheader",
            "--states=all",
            "--Format=State:|,Reason:|,RestartCnt:|,PreemptTime:|",
            "--jobs",
        ]);
        let reply = answer(squeue.arg(&self.place.id)).unwrap_or_default();
        let written = Fate::written(&tail(&self.place.errors, offset), &self.raw_id);
        let [state, reason, restarts, preempted, ..] =
            reply.split('|').map(str::trim).collect::<Vec<_>>()[..]
        else {
            return Verdict {
                is_requeued: written == Some(Fate::Requeued),
                is_running: written.is_none(),
                fate: written,
            };
        };
        let is_requeued = restarts.parse().is_ok_and(|restarts: u32| restarts > self.restarts);
        let (is_running, is_preempted) =
            (state == "RUNNING", preempted.starts_with(|c: char| c.is_ascii_digit()));
        let fate = match written {
            Some(Fate::TimeLimit | Fate::Requeued | Fate::Cancelled) | None if is_preempted => {
                Some(Fate::Preempted)
            }
            // Slurm says so too of a step that it ends because one of its tasks has died.
            Some(Fate::Cancelled) if is_running => None,
            Some(fate) => Some(fate),
            None if is_running => None,
            None if reason == "TimeLimit" => Some(Fate::TimeLimit),
            None if reason == "NodeDown" => Some(Fate::NodeFailed(None)),
            None => Some(if is_requeued { Fate::Requeued } else { Fate::Cancelled }),
        };
        Verdict { fate, is_requeued, is_running }
    }
}

pub struct Verdict {
    pub fate: Option<Fate>,
    /// Slurm will start it again by itself.
    pub is_requeued: bool,
    /// It still has its nodes.
    pub is_running: bool,
}

/// Of a job that has recorded no outcome. `state` is `None` if Slurm has forgotten it, and an unknown one gives `None`.
pub(super) fn standing(job: &SlurmJob, state: Option<&str>, reason: &str) -> Option<Standing> {
    let id = &job.id;
    let of =
        |fate: Fate| fate.failure(id).map_or_else(|| Standing::Cancelled(Fate::remark(id)), Standing::Failed);
    let failed = |how: &str| {
        let (words, file) = (last_words(&job.errors, 0), job.errors.display());
        let detail = if words.is_empty() {
            format!("It wrote nothing to {file}. Do the nodes see that directory?")
        } else {
            format!("Its last output, from {file}:\n{words}")
        };
        Standing::Failed(Failure {
            detail,
            ..Failure::new(FailureKind::Startup, format!("Slurm job {id} {how}"))
        })
    };
    Some(match state {
        Some("PENDING" | "REQUEUED" | "REQUEUE_HOLD" | "REQUEUE_FED" | "RESV_DEL_HOLD" | "SPECIAL_EXIT") => {
            Standing::Waiting(if reason == "None" { String::new() } else { reason.into() })
        }
        Some("SUSPENDED" | "STOPPED") => Standing::Waiting("Suspended".into()),
        Some("RUNNING" | "CONFIGURING" | "COMPLETING" | "SIGNALING" | "STAGE_OUT" | "RESIZING") => {
            Standing::Running
        }
        Some("CANCELLED") => of(Fate::Cancelled),
        Some("TIMEOUT" | "DEADLINE") => of(Fate::TimeLimit),
        Some("PREEMPTED") => of(Fate::Preempted),
        Some("NODE_FAIL" | "BOOT_FAIL") => of(Fate::NodeFailed(None)),
        Some("OUT_OF_MEMORY") => of(Fate::OutOfMemory(String::new())),
        Some("FAILED" | "COMPLETED") | None => match Fate::written(&tail(&job.errors, 0), id) {
            Some(fate @ Fate::OutOfMemory(_)) => of(fate),
            Some(fate) if state.is_none() => of(fate),
            _ if state.is_some() => failed("ended before Oarlock had an outcome"),
            _ if job.errors.metadata().is_ok_and(|about| about.len() > 0) => {
                failed("has left the queue with no outcome")
            }
            _ => Standing::Forgotten(format!("Slurm job {id} has left the queue with no outcome")),
        },
        Some(_) => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_words_of_old_and_new_versions() {
        let fate = |text: &str| Fate::written(text, "7");
        let at = "ON n1 CANCELLED AT 2026-09-21T10:00:00";
        assert_eq!(
            fate(&format!("slurmstepd: error: *** JOB 7 {at} DUE TO TIME LIMIT ***")),
            Some(Fate::TimeLimit)
        );
        assert_eq!(
            fate(&format!("[2026-09-21T10:00:00.1] error: *** STEP 7.0 {at} DUE to SIGNAL Terminated ***")),
            Some(Fate::Cancelled)
        );
        assert_eq!(fate(&format!("slurmstepd: error: *** JOB 77 {at} DUE TO PREEMPTION ***")), None);
        let lost = format!(
            "srun: error: Node failure on n2\nslurmstepd: error: *** JOB 7 {at} DUE TO NODE FAILURE, SEE"
        );
        assert_eq!(fate(&lost), Some(Fate::NodeFailed(Some("n2".into()))));
        for line in
            ["Detected 1 oom-kill event(s) in StepId=7.0.", "Detected 2 oom_kill events in StepId=7.0."]
        {
            assert_eq!(fate(&format!("{line}\n*** STEP 7.0 {at} ***")), Some(Fate::OutOfMemory(line.into())));
        }
    }
}
