//! Checks a task's calls, fits the task to where it will run, and starts a job for each.

use std::rc::Rc;

use super::Driver;
use super::fit::Fitted;
use super::job::{self, Submission};
use super::protocol::{Arguments, Definition, Kind, Scope};
use super::requests::refuse;
use super::run::RunState;
use crate::Error;

const MOST_JOBS: usize = 200_000;
const DEEPEST: u32 = 32;

impl Driver {
    /// The image of the task's pods, which becomes a part of its key. Empty unless it runs in pods.
    async fn image(&self, run: &str, task: &mut Definition) -> Result<String, Error> {
        let Some(submitter) = self.kubernetes() else { return Ok(String::new()) };
        let may_build = self.run(run).is_none_or(|run| !run.is_dry() || run.export.is_some());
        let name = submitter.image(run, task.image.take(), task.cache, may_build).await?;
        // A tag may stand for other libraries tomorrow.
        task.cache &= name.contains('@');
        let mounted = self.cluster.as_ref().and_then(|cluster| cluster.venue.mounted_environment());
        if let Some(unseen) = mounted.filter(|prefix| task.cache && !prefix.exists()) {
            task.cache = false;
            self.live.say(format!(
                "{} is not cached, since a change in {} cannot be seen from here",
                task.name,
                unseen.display()
            ));
        }
        task.parts.insert("image".into(), name.rsplit('@').next().unwrap_or_default().into());
        Ok(name)
    }

    pub(super) async fn submit(
        self: &Rc<Self>,
        scope: Scope,
        mut task: Definition,
        calls: Vec<Arguments>,
    ) -> Result<(), Error> {
        let image = self.image(&scope.run, &mut task).await;
        let image = image.or_else(|error| refuse(format!("{} cannot run: {error}", task.name)))?;
        let is_it = |run: &Rc<RunState>| run.id() == scope.run && run.generation == scope.generation;
        let mut run = self.open_runs().into_iter().find(is_it);
        if run.is_none() && scope.parent.is_some() {
            // The rank has lost the driver that started it, and has started this one.
            let stored = self.watcher(&scope.run).await?.run.clone();
            run = self.open_runs().into_iter().find(is_it).or_else(|| {
                let run = Rc::new(RunState::new(stored, scope.generation, Kind::Borrowed, false));
                self.open(&run);
                Some(run)
            });
        }
        let Some(run) = run else { return refuse(format!("run {} has ended", scope.run)) };
        if run.jobs.borrow().len() + calls.len() > MOST_JOBS {
            return refuse(format!("a run can have {MOST_JOBS} jobs; give each job more of the work"));
        }
        if scope.depth >= DEEPEST {
            return refuse(format!("tasks can submit tasks {DEEPEST} deep, and {} goes deeper", task.name));
        }
        let venue = self.cluster.as_ref().map(|cluster| &cluster.venue);
        let mut fitted = Fitted::new(&task, &self.machine, venue)
            .or_else(|error| refuse(format!("{} cannot run: {error}", task.name)))?;
        fitted.needs.image = image;
        if fitted.lacks_gpus && self.told.borrow_mut().insert(task.name.clone()) {
            self.live.say(format!(
                "this machine lacks the GPUs that {} asks for, so it runs on the CPU",
                task.name
            ));
        }
        let held = venue.and_then(|venue| Some(venue.allocation()?.cpus_for(&fitted.needs)));
        if let Some((asked, held)) = fitted.needs.cpus.zip(held).filter(|(asked, held)| asked > held)
            && self.told.borrow_mut().insert(task.name.clone())
        {
            self.live.say(format!(
                "{} asks for {asked} CPUs on a node, and gets the {held} that this allocation has",
                task.name
            ));
        }
        task.setting.leading_path = venue.map(|venue| {
            let is_callers = |entry: &&std::path::PathBuf| {
                venue.has_own_python() && entry.to_string_lossy().contains("/lib/python3")
            };
            task.setting.path.iter().filter(|entry| !is_callers(entry)).cloned().collect()
        });
        task.setting.libraries = (!self.address.in_pods).then(|| oarlock_store::uses::stamp(&task.setting));
        let submission = Rc::new(Submission { scope, task, fitted });
        for call in calls {
            if !run.jobs.borrow().contains_key(&call.job) {
                job::submit(self, &run, &submission, call);
            }
        }
        Ok(())
    }
}
