//! A rank's successor, made ready while the rank still runs.

use std::time::Duration;

use tokio::time::timeout;

use super::{Loaded, Pool, Step};
use crate::rank::{Env, RENDEZVOUS};

/// A standby's import may wait for ever on something that the running rank holds.
const STANDBY_PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Standby {
    pub(super) loaded: Loaded,
    /// The server's steps when this was forked from it.
    pub(super) inherited: Option<Vec<Step>>,
    env: Env,
}

impl Pool {
    pub(super) async fn stand_by(
        &self,
        rank: u32,
        env: Env,
        earlier: Option<Standby>,
        server: Option<&Loaded>,
    ) -> Option<Standby> {
        let inherited = server.map(|server| server.steps.clone());
        let mut earlier = earlier.filter(|standby| standby.suits(&env) && standby.inherited == inherited);
        let mut early_env = env.clone();
        early_env.retain(|name, _| !RENDEZVOUS.contains(&name.as_str()));
        loop {
            let steps: Vec<_> = {
                let known = self.known.borrow();
                let imports = known
                    .imports
                    .get(&rank)?
                    .iter()
                    .take_while(|step| !known.unloadable.contains(&step.module));
                imports
                    .filter(|step| !inherited.iter().flatten().any(|shared| shared == *step))
                    .cloned()
                    .collect()
            };
            let mut loaded =
                match (earlier.take().filter(|standby| steps.starts_with(&standby.loaded.steps)), server) {
                    (Some(standby), _) => standby.loaded,
                    (None, Some(server)) => Loaded {
                        interpreter: server.interpreter.fork(self.spawner.children.clone()).await.ok()?,
                        steps: Vec::new(),
                    },
                    (None, None) => {
                        Loaded { interpreter: self.spawner.interpreter(&early_env).ok()?, steps: Vec::new() }
                    }
                };
            let first_new = loaded.steps.len();
            let preloading =
                timeout(STANDBY_PATIENCE, loaded.preload(&steps, &early_env, &RENDEZVOUS, false));
            let Err((index, reason)) =
                preloading.await.unwrap_or_else(|_| Err((first_new, "an import hung".into())))
            else {
                return Some(Standby { loaded, inherited, env });
            };
            let mut known = self.known.borrow_mut();
            known.reason = Some(reason);
            known.unloadable.insert(steps.get(index)?.module.clone());
        }
    }
}

impl Standby {
    pub(super) fn suits(&self, env: &Env) -> bool {
        let early = |(name, _): &(&String, &String)| !RENDEZVOUS.contains(&name.as_str());
        self.loaded.interpreter.child.is_running()
            && self.env.iter().filter(early).eq(env.iter().filter(early))
    }
}
