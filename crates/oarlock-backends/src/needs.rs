use std::time::Duration;

use oarlock_types::Resources;

/// What a job asks for, on each of its nodes. The profile has the defaults.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Needs {
    pub name: String,
    pub min_nodes: u32,
    pub max_nodes: u32,
    pub ranks_per_node: u32,
    pub is_gang: bool,
    /// Its nodes may share machines, as TensorFlow's do.
    pub packs: bool,
    pub cpus: Option<u32>,
    pub memory: Option<u64>,
    pub gpus: Option<u32>,
    pub gpu_type: Option<String>,
    pub disk: Option<u64>,
    pub grace: Duration,
    /// The rest is for Kubernetes, which can give each role its own.
    pub groups: Vec<Group>,
    pub limits: Resources,
    pub retries: u32,
    pub image: String,
}

/// Nodes that are alike.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    /// Empty unless it is one of TensorFlow's.
    pub role: String,
    pub nodes: u32,
    pub resources: Resources,
}

impl Needs {
    /// Of a job that asks for nothing special.
    pub fn plain(name: &str, nodes: u32, ranks_per_node: u32, grace: Duration) -> Self {
        let groups = vec![Group { nodes, ..Group::default() }];
        Self {
            name: name.into(),
            min_nodes: nodes,
            max_nodes: nodes,
            ranks_per_node,
            grace,
            groups,
            ..Self::default()
        }
    }
}
