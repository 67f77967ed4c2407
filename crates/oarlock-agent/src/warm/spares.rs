//! The fork servers of earlier tasks, kept for later ones that would start just the same server.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;

use oarlock_types::{NodeSpec, Setting};

use super::interpreter::Prediction;
use super::spawn::Sessions;
use super::{Loaded, Step};
use crate::rank::{Env, per_rank_names, shared_by_ranks};

/// Each may hold a copy of PyTorch.
const MOST_SERVERS: usize = 3;
const MOST_PREDICTIONS: usize = 256;

/// The interpreter's whole start, and the variables that only its ranks have.
type Conditions = (Setting, Env, Vec<&'static str>);

/// What a server was started for.
pub(super) struct Lease {
    conditions: Conditions,
    predicted: Vec<Step>,
    /// How many of those it could load.
    loaded: usize,
    /// Why not all.
    pub(super) spoiled: Option<String>,
    /// By the name of the task's file.
    predictions: HashMap<OsString, Prediction>,
}

fn describe(spec: &NodeSpec) -> Option<(Conditions, OsString)> {
    let call = spec.job.call()?;
    Some(((call.setting.clone(), shared_by_ranks(spec), per_rank_names(spec)), call.code.file_name()?.into()))
}

impl Lease {
    pub(super) fn new(
        spec: &NodeSpec,
        server: &Loaded,
        prediction: Prediction,
        spoiled: Option<String>,
    ) -> Option<Self> {
        let (conditions, code) = describe(spec)?;
        let predicted = prediction.steps.clone();
        Some(Self {
            conditions,
            predicted,
            loaded: server.steps.len(),
            spoiled,
            predictions: [(code, prediction)].into(),
        })
    }
}

#[derive(Default)]
pub(crate) struct Spares {
    pub(super) sessions: Sessions,
    /// The one that was used last comes last.
    servers: RefCell<Vec<(Loaded, Lease)>>,
}

impl Spares {
    pub(super) async fn take(&self, spec: &NodeSpec) -> Option<(Loaded, Prediction, Lease)> {
        let (conditions, code) = describe(spec)?;
        let mut servers = self.servers.take();
        servers.retain(|(server, _)| server.interpreter.child.is_running());
        let fits = |lease: &Lease| lease.conditions == conditions;
        let known = servers
            .iter()
            .find_map(|(_, lease)| lease.predictions.get(&code).filter(|_| fits(lease)))
            .cloned();
        let prediction = match (known, servers.iter_mut().find(|(_, lease)| fits(lease))) {
            (None, Some((server, _))) => {
                server.interpreter.predict(spec.job.call().map(|call| call.code.as_path())).await
            }
            (known, _) => known,
        };
        let found = prediction.and_then(|prediction| {
            let index =
                servers.iter().position(|(_, lease)| fits(lease) && lease.predicted == prediction.steps)?;
            let (server, mut lease) = servers.remove(index);
            if lease.predictions.len() >= MOST_PREDICTIONS {
                lease.predictions.clear();
            }
            lease.predictions.entry(code).or_insert_with(|| prediction.clone());
            Some((server, prediction, lease))
        });
        self.servers.replace(servers);
        found
    }

    /// A server that has learned more for a restart is that job's own.
    pub(super) fn give_back(&self, server: Loaded, lease: Lease) {
        let mut servers = self.servers.borrow_mut();
        if server.steps.len() == lease.loaded {
            servers.push((server, lease));
        }
        if servers.len() > MOST_SERVERS {
            servers.remove(0);
        }
    }
}
