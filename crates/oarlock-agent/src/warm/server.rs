//! Starts the fork server, and adds to it.

use super::interpreter::{Message, Request};
use super::{Loaded, Pool, Step, Warm};
use crate::rank::{Env, per_rank_names};

impl Pool {
    /// Gets the job's first fork server, with what the program's source says that it will import.
    pub(super) async fn predict(&self, warm: &mut Warm) {
        if self.discard.take() {
            (warm.server, warm.standbys, warm.lease) = Default::default();
        }
        if std::mem::replace(&mut warm.predicted, true) || !self.may_warm() {
            return;
        }
        let spec = &self.spawner.spec;
        if let Some((server, prediction, lease)) = self.spares.take(spec).await {
            let mut known = self.known.borrow_mut();
            (known.reaches, known.reason) =
                (Some(prediction.reaches), lease.spoiled.clone().or(prediction.reason));
            (warm.server, warm.lease) = (Some(server), Some(lease));
            return;
        }
        let Ok(mut interpreter) = self.spawner.interpreter(&Env::new()) else { return };
        let Some(prediction) = interpreter.predict(spec.job.call().map(|call| call.code.as_path())).await
        else {
            return;
        };
        self.known.borrow_mut().reaches = Some(prediction.reaches.clone());
        if self.may_share() {
            self.known.borrow_mut().reason.clone_from(&prediction.reason);
            warm.server =
                self.serve(Some(Loaded { interpreter, steps: Vec::new() }), prediction.steps.clone()).await;
            let spoiled = self
                .known
                .borrow()
                .reason
                .clone()
                .filter(|reason| Some(reason) != prediction.reason.as_ref());
            warm.lease = warm
                .server
                .as_ref()
                .and_then(|server| super::spares::Lease::new(spec, server, prediction, spoiled));
        }
    }

    /// With `--virtual-local-rank` each rank has other devices, so only standbys can be warm.
    fn may_share(&self) -> bool {
        self.may_warm() && !self.spawner.spec.job.torch().is_some_and(|torch| torch.virtual_local_rank)
    }

    /// Adds to the fork server what all ranks were seen to import alike, and replaces it if it died.
    pub(super) async fn share(&self, warm: &mut Warm) {
        let mut steps = warm.server.as_ref().map(|server| server.steps.clone()).unwrap_or_default();
        warm.server.take_if(|server| !server.interpreter.child.is_running());
        let has = warm.server.as_ref().map_or(0, |server| server.steps.len());
        {
            let known = self.known.borrow();
            let new_to_server = |rank| {
                let imports = known.imports.get(&rank).into_iter().flatten();
                let imports = imports.filter(|step| !known.unshareable.contains(&step.module));
                imports.filter(|step| step.shareable && !steps.contains(step)).cloned().collect::<Vec<_>>()
            };
            let common =
                (0..self.spawner.spec.job.ranks_per_node).map(new_to_server).reduce(|ours, theirs| {
                    ours.into_iter().zip(theirs).take_while(|(a, b)| a == b).map(|(step, _)| step).collect()
                });
            steps.extend(common.unwrap_or_default());
        }
        if steps.len() > has && self.may_share() {
            warm.server = self.serve(warm.server.take(), steps).await;
        }
    }

    /// A fork server with as many of `steps` as can be forked. `server` holds the first of them.
    async fn serve(&self, mut server: Option<Loaded>, mut steps: Vec<Step>) -> Option<Loaded> {
        let (withheld, mut spoiled_before) = (per_rank_names(&self.spawner.spec), false);
        // With nothing to preload, a fork is still quicker, unless there was a reason to preload nothing.
        while !steps.is_empty() || self.known.borrow().reason.is_none() {
            let mut loaded = match server.take() {
                Some(loaded) => loaded,
                None => {
                    Loaded { interpreter: self.spawner.interpreter(&Env::new()).ok()?, steps: Vec::new() }
                }
            };
            let Err((index, reason)) = loaded.preload(&steps, &Env::new(), &withheld, true).await else {
                return Some(loaded);
            };
            let mut known = self.known.borrow_mut();
            // Each try costs all the imports again, so the second spoiler takes the later steps with it.
            let end = if std::mem::replace(&mut spoiled_before, true) {
                steps.len()
            } else {
                steps.len().min(index + 1)
            };
            known.unshareable.extend(steps.drain(index..end).map(|step| step.module));
            known.reason = Some(reason);
        }
        None
    }
}

impl Loaded {
    /// Imports those of `steps` that it lacks. The error is the index of the step that spoiled it, and why.
    pub(super) async fn preload(
        &mut self,
        steps: &[Step],
        env: &Env,
        withheld: &[&str],
        to_fork: bool,
    ) -> Result<(), (usize, String)> {
        let has = self.steps.len();
        self.interpreter.send(&Request::Preload { steps: &steps[has..], env, withheld, to_fork }, &[]).ok();
        match self.interpreter.reply().await {
            Some(Message::Preloaded {}) => {
                self.steps = steps.to_vec();
                Ok(())
            }
            Some(Message::Spoiled { step, reason }) => Err((has + step, reason)),
            _ => Err((
                has,
                format!("the interpreter that was preloading {}", self.interpreter.child.wait().await),
            )),
        }
    }
}
