use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    Exception,
    Exit,
    Signal,
    Oom,
    Hang,
    Timeout,
    NodeLost,
    Preempted,
    Startup,
}

/// What went wrong in one rank, before anyone knows whether it is the cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub kind: FailureKind,
    /// Completes the sentence "rank 5 on n2 ...".
    pub summary: String,
    /// The traceback, or the last output.
    pub detail: String,
    /// It reads as the loss of a peer, so the cause is likely elsewhere.
    pub lost_peer: bool,
    /// The rank asked for no retry.
    pub fatal: bool,
}

impl Fault {
    pub fn new(kind: FailureKind, summary: impl Into<String>) -> Self {
        Self { kind, summary: summary.into(), detail: String::new(), lost_peer: false, fatal: false }
    }
}

/// Why an attempt failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub rank: Option<u32>,
    pub node: Option<String>,
    /// One line: who did what.
    pub message: String,
    pub detail: String,
    /// Ranks that failed because they lost a peer.
    pub consequences: RankSet,
    /// Ranks that went on to fail with an error of their own.
    pub also_failed: RankSet,
    /// Ranks that Oarlock stopped.
    pub stopped: RankSet,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            rank: None,
            node: None,
            message: message.into(),
            detail: String::new(),
            consequences: RankSet::default(),
            also_failed: RankSet::default(),
            stopped: RankSet::default(),
        }
    }

    /// `how` completes the sentence "node n2 ...".
    pub fn of_node(kind: FailureKind, node: &str, how: &str) -> Self {
        Self { node: Some(node.into()), ..Self::new(kind, format!("node {node} {how}")) }
    }
}

/// A count of ranks and the lowest few of them, so that a failure's size does not grow with the gang.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankSet {
    pub count: u32,
    pub ranks: Vec<u32>,
}

impl RankSet {
    const NAMED: usize = 16;

    /// Ranks are added in rising order.
    pub fn push(&mut self, rank: u32) {
        self.count += 1;
        if self.ranks.len() < Self::NAMED {
            self.ranks.push(rank);
        }
    }
}

impl std::fmt::Display for RankSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut names: Vec<_> = self.ranks.iter().map(u32::to_string).collect();
        if self.count as usize > names.len() {
            names.push(format!("... ({} in all)", self.count));
        }
        write!(f, "{} {}", if self.count == 1 { "rank" } else { "ranks" }, names.join(", "))
    }
}
