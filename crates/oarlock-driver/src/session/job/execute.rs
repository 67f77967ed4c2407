//! Hands a job to agents, and sees it through.

use oarlock_store::Status;
use oarlock_types::{Call, Event, Outcome, Program, duration};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{Life, Ready, Submission};
use crate::Error;
use crate::nodes::Plan;
use crate::session::protocol::{Arguments, Ending, Kind, Scope};
use crate::supervisor::{Interrupt, Supervision};

impl Life {
    pub(super) async fn execute(
        &self,
        call: &Arguments,
        ready: Ready<'_>,
        inbox: &mut mpsc::UnboundedReceiver<Interrupt>,
    ) -> Result<Ending, Error> {
        let Submission { scope, task, fitted } = &*self.submission;
        let results: serde_json::Map<_, _> =
            call.after.iter().cloned().zip(ready.results.iter().map(|value| json!(value))).collect();
        let brief = json!({
            "code": task.code,
            "inputs": call.inputs,
            "results": results,
            "call": call.for_ranks,
            "scope": Scope { parent: Some(self.job.id.clone()), depth: scope.depth + 1, ..scope.clone() },
            "driver": self.driver.address,
        });
        let program = Program::Task(Box::new(Call {
            run: self.run.watcher.run.id.clone(),
            generation: self.run.generation,
            job: self.job.id.clone(),
            key: ready.key,
            cache: task.cache.then(|| (ready.parts, call.inputs.clone())),
            holds: ready.holding.clone(),
            tethered: self.run.kind == Kind::Call || self.driver.cluster.is_some(),
            setting: task.setting.clone(),
            code: task.code.clone(),
            brief: brief.to_string(),
        }));
        let mut job = fitted.job(&self.driver.machine, program, &ready.holding.gpus);
        job.spec.policy.first_attempt = ready.first_attempt;
        let is_one_of_many = self.run.has_many_jobs() || self.job.parent.is_some();
        let is_one_rank =
            task.gang.is_none() || job.spec.output.ranks.as_ref().is_some_and(|ranks| ranks.len() <= 1);
        let name = self.name().replace(char::is_control, " ");
        job.spec.output.label = match (is_one_of_many, is_one_rank) {
            (false, true) => None,
            (false, false) => Some("[rank ${rank}] ".into()),
            (true, true) => Some(format!("[{name}] ")),
            (true, false) => Some(format!("[{name} rank ${{rank}}] ")),
        };
        let prefix = if is_one_of_many { format!("{name}: ") } else { String::new() };
        if let Some(cluster) = &self.driver.cluster {
            return Box::pin(self.execute_on(cluster, job, prefix, ready.reasons, inbox)).await;
        }
        let plan = Plan::new(job, &self.driver.agents, Some(&self.driver.store))?;
        self.set_status(Status::Running);
        self.tell("started");
        let started = Instant::now();
        // Boxed, so that the thousands of jobs that only wait stay small.
        let finished =
            Box::pin(Supervision::new(plan, &self.driver.agents, prefix).run(inbox, &|_| {})).await?;
        if finished.agent_died {
            self.record(Event::Ended { outcome: finished.outcome.clone() });
        }
        if matches!(finished.outcome, Outcome::Succeeded { .. }) {
            self.tell(&format!("succeeded in {}", duration::brief(started.elapsed())));
        }
        self.job.shown.replace(finished.shown);
        Ok(Ending {
            value: finished.value,
            uses: finished.uses,
            ..self.ending(&finished.outcome, ready.first_attempt)
        })
    }
}
