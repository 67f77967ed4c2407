//! Hands a job to a cluster, and sees it through.

use std::rc::Rc;

use oarlock_store::Status;
use oarlock_types::{Beginning, Event, Origin, Outcome, ousted_report};
use serde_json::json;
use tokio::sync::mpsc;

use super::Life;
use crate::cluster::{Cargo, Cluster, Errand, Seat};
use crate::session::protocol::{Ending, Kind};
use crate::steward::Commission;
use crate::supervisor::Interrupt;
use crate::{Error, Job};

impl Life {
    pub(super) async fn execute_on(
        &self,
        cluster: &Rc<Cluster>,
        Job { spec, share_gpus, .. }: Job,
        prefix: String,
        reasons: Vec<String>,
        inbox: &mut mpsc::UnboundedReceiver<Interrupt>,
    ) -> Result<Ending, Error> {
        let (run, task, fitted) = (&self.run, &self.submission.task, &self.submission.fitted);
        let (key, first_attempt) =
            (spec.call().map(|call| call.key.clone()).unwrap_or_default(), spec.policy.first_attempt);
        let beginning = run.origin.clone().filter(|_| run.is_dry()).map(|origin| Beginning {
            name: task.name.clone(),
            origin: Some(Origin {
                name: origin.name.clone().filter(|_| run.kind != Kind::Workflow),
                ..origin
            }),
            is_job: true,
            ..Beginning::default()
        });
        let errand = Errand {
            run: run.watcher.run.clone(),
            generation: run.generation,
            job: self.job.id.clone(),
            needs: fitted.needs.clone(),
            directory: task.setting.directory.clone(),
            cargo: Cargo::Task(Box::new(Commission {
                spec,
                share_gpus,
                prefix,
                beginning,
                is_whole_run: !matches!(run.kind, Kind::Workflow | Kind::Borrowed),
            })),
            files: task.files.clone(),
            variables: Default::default(),
            is_preview: run.is_dry(),
            export: run.export,
        };
        let Some(handed) = cluster.hand_over(errand, inbox).await? else {
            return Ok(self.end(Outcome::CANCELLED));
        };
        match &handed.seat {
            Seat::Preview(script) => {
                run.record_export().await;
                run.plan(json!({"task": task.name, "cached": false, "size": fitted.size, "miss": reasons, "script": script}));
                return Ok(self.blank());
            }
            Seat::Queue(place) => {
                self.record(Event::Queued { key, place: place.clone() });
                run.let_go(&self.job);
            }
            Seat::Child(_) => {}
        }
        let observe = |job: &oarlock_store::JobView| {
            if !job.status.has_ended() && job.status != self.job.status.get() {
                self.set_status(job.status);
                (job.status == Status::Running).then(|| self.tell("started"));
            }
        };
        let (job, record) = ((&run.watcher, &*self.job.id, run.generation), |event| self.record(event));
        let followed = cluster.follow(handed, job, inbox, observe, record).await?;
        if matches!(followed.outcome, Outcome::Succeeded { .. }) {
            self.tell("succeeded");
        }
        let ending = self.ending(&followed.outcome, first_attempt);
        let report =
            ending.report.clone().or(followed.remark.map(|remark| ousted_report(&task.name, &remark)));
        Ok(self
            .driver
            .retrieve(Ending { value: followed.take.value, uses: followed.take.uses, report, ..ending })
            .await)
    }
}
