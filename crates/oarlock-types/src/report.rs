//! How a job or a run has ended badly, as the terminal, `show` and `TaskFailed` all give it.

use std::fmt;

use crate::{Failure, Outcome, RankSet, counted, short_job_id, split_job_id};

impl Outcome {
    /// `None` unless the job has failed. `job` is `None` if the run was not recorded.
    pub fn report(&self, task: &str, retries: u32, job: Option<&str>, resumable: bool) -> Option<String> {
        let Self::Failed { attempt, failure } = self else { return None };
        Some(FailureReport { task, failure, attempt: *attempt, retries, job, resumable }.to_string())
    }
}

/// For a job that was cancelled from outside Oarlock.
pub fn ousted_report(task: &str, remark: &str) -> String {
    format!("{task} was cancelled: {remark}")
}

/// For a run whose function could not go on.
pub fn cut_short_report(name: &str, cause: &str, run: &str) -> String {
    format!("{name} was cut short: {cause}\n\n  resume: oarlock resume {run}")
}

struct FailureReport<'a> {
    task: &'a str,
    failure: &'a Failure,
    attempt: Option<u32>,
    retries: u32,
    job: Option<&'a str>,
    resumable: bool,
}

impl fmt::Display for FailureReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let failure = self.failure;
        write!(f, "{} failed: {}", self.task, failure.message)?;
        if let Some(attempt) = self.attempt.filter(|_| self.retries > 0) {
            write!(f, " (attempt {} of {})", attempt + 1, self.retries.max(attempt) + 1)?;
        }

        let mut footer = Vec::new();
        let mut others = |set: &RankSet, one: &str, many: &str| {
            if set.count > 0 {
                let noun = if failure.rank.is_some() { "other rank" } else { "rank" };
                let what = if set.count == 1 { one } else { many };
                footer.push(format!("{} {what} ({set}).", counted(set.count, noun)));
            }
        };
        others(&failure.also_failed, "then failed too", "then failed too");
        others(&failure.consequences, "lost its connection as a result", "lost their connection as a result");
        others(&failure.stopped, "was stopped as a result", "were stopped as a result");
        if let Some(job) = self.job {
            let (run, own) = split_job_id(job);
            if self.attempt.is_some() {
                let rank = failure.rank.map(|rank| format!(" --rank {rank}")).unwrap_or_default();
                let (gap, id) = if own == "0" {
                    ("", run)
                } else {
                    (if self.resumable { "  " } else { "" }, short_job_id(job))
                };
                footer.push(format!("logs: {gap}oarlock logs {id}{rank}"));
            }
            if self.resumable {
                footer.push(format!("resume: oarlock resume {run}"));
            }
        }

        for block in [failure.detail.trim_end(), &footer.join("\n")] {
            if !block.is_empty() {
                writeln!(f)?;
                for line in block.lines() {
                    write!(f, "\n{}{line}", if line.is_empty() { "" } else { "  " })?;
                }
            }
        }
        Ok(())
    }
}
