//! A job's objects: an Indexed Job for each kind of pod, and a headless Service.

use std::path::Path;

use oarlock_types::{KubernetesProfile, Location, Place, Resources, variables};
use serde_json::{Map, Value, json};

use crate::{Group, Needs};

/// A pod's own directory.
pub const HOME: &str = "/oarlock";
/// The exit status of a pod that is to be replaced.
pub const EVICTED: i32 = 143;
/// Python and Oarlock end so when another pod would do no better.
const HOPELESS: [i32; 2] = [1, 2];
pub(super) const OURS: (&str, &str) = ("app.kubernetes.io/managed-by", "oarlock");
/// Labels all of a job's objects with the name of the first.
pub(super) const JOB: &str = "oarlock/job";
pub(super) const FIRST_NODE: &str = "oarlock/first-node";
pub(super) const MIN_NODES: &str = "oarlock/min-nodes";
const CONTAINER: &str = "oarlock";
/// Beyond the grace period: for the snapshot and the logs to be stored.
const STORING: u64 = 30;
/// With a hash, a role and a pod's number, a host's name stays within its 63 bytes.
const LONGEST_SLUG: usize = 32;
/// The steward counts retries. These stand in for pods that a node fails to start, and record why the job has failed.
const SPARE_PODS: u32 = 3;
const OF_POD: [&str; 4] = ["containers", "restartPolicy", "hostname", "subdomain"];
const OF_CONTAINER: [&str; 5] = ["name", "image", "command", "args", "workingDir"];

/// Valid as the start of any object's name.
fn slug(name: &str) -> String {
    let name = name.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    let words: Vec<_> =
        name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let mut slug = words.join("-");
    if !slug.starts_with(|c: char| c.is_ascii_lowercase()) {
        slug.insert_str(0, "job-");
    }
    slug[..slug.len().min(LONGEST_SLUG)].trim_end_matches('-').into()
}

pub fn job_name(task: &str, job: &str, generation: u32) -> String {
    format!("{}-{:.12}", slug(task), blake3::hash(format!("{job} {generation}").as_bytes()).to_hex())
}

/// Whether the profile mounts a volume at `path` or above it.
pub fn shares(profile: &KubernetesProfile, path: &Path) -> bool {
    let mounts = profile.container.get("volumeMounts").and_then(Value::as_array);
    mounts
        .into_iter()
        .flatten()
        .filter_map(|mount| mount["mountPath"].as_str())
        .any(|at| path.starts_with(at))
}

pub fn yaml(documents: &[Value]) -> Result<String, String> {
    serde_saphyr::to_string_multiple(documents).map_err(|error| error.to_string())
}

/// Tables are merged and lists joined. An item takes the place of one with its mount path or name.
pub(super) fn merge(into: &mut Value, other: Value) {
    let identity = |item: &Value| item.get("mountPath").or(item.get("name")).cloned();
    match (into, other) {
        (Value::Object(into), Value::Object(other)) => {
            other.into_iter().for_each(|(key, value)| merge(into.entry(key).or_insert(Value::Null), value))
        }
        (Value::Array(into), Value::Array(other)) => {
            into.retain(|old| {
                identity(old).is_none() || other.iter().all(|new| identity(new) != identity(old))
            });
            into.extend(other);
        }
        (into, other) => *into = other,
    }
}

/// Kubernetes would expand `$(NAME)` in it.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn quantities(amounts: &Resources) -> Map<String, Value> {
    let bytes = |bytes: f64| match bytes.ceil() as u64 {
        bytes if bytes % (1 << 20) == 0 => format!("{}Mi", bytes >> 20),
        bytes => bytes.to_string(),
    };
    let all = [
        ("cpu", amounts.cpu.map(|cpus| format!("{}m", (cpus * 1000.0).round()))),
        ("memory", amounts.memory.map(bytes)),
        ("ephemeral-storage", amounts.disk.map(bytes)),
    ];
    all.into_iter().filter_map(|(name, amount)| Some((name.into(), amount?.into()))).collect()
}

pub struct Manifests<'a> {
    pub profile: &'a KubernetesProfile,
    pub needs: &'a Needs,
    pub name: &'a str,
    pub run: &'a str,
    /// For `oarlock pod`.
    pub args: &'a [String],
    pub store: &'a Location,
    /// Where the project's files are unpacked, unless the pods share them.
    pub source_at: Option<&'a Path>,
}

impl Manifests<'_> {
    /// The task's own win over the profile's `resources`.
    fn resources(&self, own: &Resources, mut resources: Value) -> Value {
        let (limits, of_profile) = (&self.needs.limits, self.profile.gpus.filter(|_| self.needs.is_gang));
        merge(&mut resources, json!({"requests": quantities(own), "limits": quantities(limits)}));
        // Kubernetes takes a limit for the request too.
        if resources["requests"].get("cpu").or(resources["limits"].get("cpu")).is_none() {
            resources["requests"]["cpu"] = self.needs.ranks_per_node.to_string().into();
        }
        if let Some(gpus) = own.gpu.or(of_profile).filter(|gpus| *gpus > 0) {
            resources["limits"][&self.profile.gpu_resource] = gpus.to_string().into();
        }
        resources
    }

    fn labels(&self) -> Value {
        let mut labels = json!(self.profile.labels);
        merge(&mut labels, json!({OURS.0: OURS.1, "oarlock/run": self.run, JOB: self.name}));
        labels
    }

    pub(super) fn metadata(&self, name: &str, annotations: Value) -> Value {
        let mut metadata = json!({"name": name});
        self.profile.namespace.iter().for_each(|namespace| metadata["namespace"] = json!(namespace));
        merge(&mut metadata, json!({"labels": self.labels(), "annotations": self.profile.annotations}));
        merge(&mut metadata["annotations"], annotations);
        metadata
    }

    /// `more` are further arguments of `oarlock pod`.
    pub(super) fn pod(&self, group: &Group, container_name: &str, more: &[String]) -> Result<Value, String> {
        let KubernetesProfile { pod: own_pod, container: own_container, python, .. } = self.profile;
        for (table, own, ours) in [("pod", own_pod, &OF_POD[..]), ("container", own_container, &OF_CONTAINER)]
        {
            if let Some(key) = ours.iter().find(|key| own.contains_key(**key)) {
                return Err(format!("the profile's {table}.{key} is for Oarlock to set"));
            }
        }
        let mut places = vec![
            ("oarlock", HOME.into(), json!({})),
            // With no size, it may take as much as the pod's memory limit or the node allows.
            ("oarlock-shm", "/dev/shm".into(), json!({"medium": "Memory"})),
        ];
        places.extend(self.source_at.map(|root| ("oarlock-source", root.to_string_lossy(), json!({}))));
        let mut container = json!({
            "name": container_name,
            "image": self.needs.image,
            "command": [literal(python), "-P", "-m", "oarlock", "pod"],
            "args": Vec::from_iter(self.args.iter().chain(more).map(|arg| literal(arg))),
            "env": [
                {"name": variables::STORE, "value": literal(&self.store.place.to_string())},
                {"name": variables::POD_IP, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
                {"name": variables::POD_CPUS, "valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}},
            ],
            "resources": {},
            "volumeMounts": Vec::from_iter(places.iter().map(|(name, at, _)| json!({"name": name, "mountPath": at}))),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        merge(&mut container, own_container.clone().into());
        container["resources"] = self.resources(&group.resources, container["resources"].take());
        let mut pod = json!({
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": self.needs.grace.as_secs() + STORING,
            "enableServiceLinks": false,
            "containers": [container],
            "volumes": Vec::from_iter(places.iter().map(|(name, _, kind)| json!({"name": name, "emptyDir": kind}))),
        });
        if matches!(self.store.place, Place::Directory(_)) {
            // The store is private to its owner.
            let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
            pod["securityContext"] = json!({"runAsUser": user, "runAsGroup": group});
        }
        merge(&mut pod, own_pod.clone().into());
        if let Some(kind) = &group.resources.gpu_type {
            merge(&mut pod, json!({"nodeSelector": {&self.profile.gpu_label: kind}}));
        }
        Ok(pod)
    }

    pub(super) fn template(&self, pod: Value) -> Value {
        // That sidecar would keep a pod running for ever, and Kubeflow's namespaces add it by default.
        let mut labels = json!({"sidecar.istio.io/inject": "false"});
        merge(&mut labels, self.labels());
        json!({"metadata": {"labels": labels, "annotations": self.profile.annotations}, "spec": pod})
    }

    fn job(&self, group: &Group, first_node: u32) -> Result<Value, String> {
        let more = Vec::from_iter((first_node > 0).then(|| format!("--first-node={first_node}")));
        let mut pod = self.pod(group, CONTAINER, &more)?;
        if self.needs.max_nodes > 1 {
            pod["subdomain"] = self.name.into();
        }
        let mut template = self.template(pod);
        template["metadata"]["annotations"][FIRST_NODE] = first_node.to_string().into();
        let name = if first_node == 0 { self.name.into() } else { format!("{}-{}", self.name, group.role) };
        let on_exit = |action, statuses: &[i32]| json!({"action": action, "onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": statuses}});
        // An elastic job may lose pods without end, and its coordinator knows when that is too much.
        let is_elastic = self.needs.min_nodes < self.needs.max_nodes;
        let replacements = if is_elastic { u32::MAX } else { self.needs.retries.saturating_add(SPARE_PODS) };
        Ok(json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": self.metadata(&name, json!({MIN_NODES: self.needs.min_nodes.to_string()})),
            "spec": {
                "completionMode": "Indexed",
                "completions": group.nodes,
                "parallelism": group.nodes,
                "backoffLimitPerIndex": replacements.min(i32::MAX as u32),
                "maxFailedIndexes": 0,
                "podFailurePolicy": {"rules": [
                    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                    on_exit("Ignore", &[EVICTED]),
                    on_exit("FailJob", &HOPELESS),
                ]},
                "ttlSecondsAfterFinished": self.profile.keep as u64,
                "template": template,
            },
        }))
    }

    /// The first is to own the others.
    pub fn objects(&self) -> Result<Vec<Value>, String> {
        // Roles that ask for the same share a Job, which a queue then admits as a whole.
        let alike = self.needs.groups.chunk_by(|a, b| a.resources == b.resources);
        let (mut objects, mut first_node) = (Vec::new(), 0);
        for groups in alike {
            let group = Group { nodes: groups.iter().map(|group| group.nodes).sum(), ..groups[0].clone() };
            objects.push(self.job(&group, first_node)?);
            first_node += group.nodes;
        }
        if self.needs.max_nodes > 1 {
            objects.push(json!({
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": self.metadata(self.name, json!({})),
                "spec": {"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {JOB: self.name}},
            }));
        }
        Ok(objects)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_gives_a_valid_host_name_of_its_own() {
        let (mut random, mut seen) = (fastrand::Rng::with_seed(8), std::collections::HashSet::new());
        let alphabet: Vec<_> = "aZ09-_./ é訓<$\n".chars().collect();
        for index in 0..5000 {
            let task: String = (0..random.usize(..80)).filter_map(|_| random.choice(&alphabet)).collect();
            let name = job_name(&task, &format!("run-{}", index / 2), index % 2);
            assert!(format!("{name}-evaluator-16383").len() <= 63, "{name}");
            assert!(name.starts_with(|c: char| c.is_ascii_lowercase()), "{name}");
            assert!(name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-'), "{name}");
            assert!(seen.insert(name));
        }
    }

    #[test]
    fn a_profile_adds_to_lists_and_replaces_what_has_the_same_name() {
        let mut ours =
            json!({"env": [{"name": "A", "value": "1"}, {"name": "B"}], "t": [{"key": "x"}], "a": {"b": 1}});
        merge(&mut ours, json!({"env": [{"name": "A", "value": "2"}], "t": [{"key": "y"}], "a": {"c": 2}}));
        let env = json!([{"name": "B"}, {"name": "A", "value": "2"}]);
        assert_eq!(ours, json!({"env": env, "t": [{"key": "x"}, {"key": "y"}], "a": {"b": 1, "c": 2}}));
    }
}
