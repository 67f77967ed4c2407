//! What sets one framework's gangs apart from another's: its roles, and who must finish.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Gang {
    Torch(TorchSpec),
    /// Each of its ranks is a node, in the order of the roles.
    TensorFlow(Vec<Role>),
    Jax,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TorchSpec {
    pub role: String,
    /// `TORCHELASTIC_RUN_ID`, when it is not the run's own id.
    pub rendezvous_id: Option<String>,
    pub virtual_local_rank: bool,
    /// Ranks get `horovodrun`'s variables too.
    pub horovod: bool,
}

impl Default for TorchSpec {
    fn default() -> Self {
        Self { role: "default".into(), rendezvous_id: None, virtual_local_rank: false, horovod: false }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Role {
    pub name: String,
    pub count: u32,
    /// For each of its nodes.
    pub gpus: usize,
    pub threads: Option<u32>,
}

/// What the job needs of a rank, in order to succeed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Duty {
    #[default]
    Finish,
    /// It is stopped once the others have finished.
    Serve,
    /// It is given this long to finish after them.
    Follow(Duration),
}

impl Gang {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Torch(_) => "torch",
            Self::TensorFlow(_) => "tensorflow",
            Self::Jax => "jax",
        }
    }

    /// The node's role, and its number in that.
    pub fn role(&self, node_rank: u32) -> Option<(&Role, u32)> {
        let Self::TensorFlow(roles) = self else { return None };
        roles.iter().flat_map(|role| (0..role.count).map(move |index| (role, index))).nth(node_rank as usize)
    }

    /// Whether the node's ranks listen on a port that all others must know.
    pub fn needs_port(&self, node_rank: u32) -> bool {
        match self {
            Self::Torch(_) => false,
            Self::TensorFlow(_) => true,
            Self::Jax => node_rank == 0,
        }
    }
}
