//! A run's jobs as a graph, in which the calls of one task at one stage are one node.
//!
//! A workflow is plain Python, so only a `Job` given as an input shows where a value came from. Any other call is
//! drawn after the latest stage that had ended when it was made.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use jiff::Timestamp;
use oarlock_store::JobView;
use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Tie {
    Input,
    Submitted,
    Later,
}

#[derive(Serialize)]
struct Node<'a> {
    task: &'a str,
    stage: usize,
    /// Their places among the run's jobs.
    jobs: Vec<usize>,
}

#[derive(Serialize)]
pub(crate) struct Graph<'a> {
    nodes: Vec<Node<'a>>,
    edges: Vec<(usize, usize, Tie)>,
}

/// What one caller, the workflow or a job, has done so far.
#[derive(Default)]
struct Caller {
    /// When each of its jobs ended, with that job's node.
    ends: BinaryHeap<Reverse<(Timestamp, usize)>>,
    /// The nodes of the latest stage in which one has.
    behind: Vec<usize>,
    /// The node of its last call, if that took no handle.
    last: Option<usize>,
}

/// `jobs` are in the order of their calls.
pub(crate) fn of(jobs: &[JobView]) -> Graph<'_> {
    let (mut nodes, mut edges) = (Vec::<Node<'_>>::new(), BTreeMap::new());
    let (mut node_of, mut by_stage) = (HashMap::<&str, usize>::new(), HashMap::new());
    let mut callers = HashMap::<_, Caller>::new();
    for (place, job) in jobs.iter().enumerate() {
        let (caller, take) =
            (callers.entry(&job.parent).or_default(), job.takes.iter().rfind(|take| take.called().is_some()));
        while let Some(&Reverse((end, node))) = caller.ends.peek()
            && Some(end) <= take.and_then(|take| take.called())
        {
            caller.ends.pop();
            caller.behind.retain(|other| nodes[*other].stage >= nodes[node].stage && *other != node);
            if caller.behind.iter().all(|other| nodes[*other].stage == nodes[node].stage) {
                caller.behind.push(node);
            }
        }
        let known = |id: &String| node_of.get(id.as_str()).copied();
        let mut sources: Vec<_> = job.after.iter().filter_map(known).map(|node| (node, Tie::Input)).collect();
        let repeated = caller.last.filter(|last| sources.is_empty() && nodes[*last].task == job.task);
        if sources.is_empty() && repeated.is_none() {
            sources.extend(caller.behind.iter().map(|node| (*node, Tie::Later)));
        }
        let parent = job.parent.as_ref().and_then(known);
        if sources.is_empty() && repeated.is_none() {
            sources.extend(parent.map(|node| (node, Tie::Submitted)));
        }
        let stage =
            sources.iter().map(|(node, _)| *node).chain(parent).map(|node| nodes[node].stage + 1).max();
        let node = repeated.unwrap_or_else(|| {
            *by_stage.entry((stage, &job.task)).or_insert_with(|| {
                nodes.push(Node { task: &job.task, stage: stage.unwrap_or_default(), jobs: Vec::new() });
                nodes.len() - 1
            })
        });
        nodes[node].jobs.push(place);
        edges.extend(sources.into_iter().map(|(source, tie)| ((source, node), tie)));
        node_of.insert(&job.id, node);
        caller.last = job.after.is_empty().then_some(node);
        caller.ends.extend(take.and_then(|take| take.ended).map(|end| Reverse((end, node))));
    }
    Graph { nodes, edges: edges.into_iter().map(|((from, to), tie)| (from, to, tie)).collect() }
}
