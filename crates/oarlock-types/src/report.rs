//! The failure report, as the terminal, `show` and `TaskFailed` all give it.

use std::fmt;

use crate::{Failure, RankSet, counted, short_job_id, split_job_id};

pub struct FailureReport<'a> {
    pub task: &'a str,
    pub failure: &'a Failure,
    pub attempt: Option<u32>,
    pub retries: u32,
    /// `None` if the run was not recorded.
    pub job: Option<&'a str>,
    pub resumable: bool,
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
