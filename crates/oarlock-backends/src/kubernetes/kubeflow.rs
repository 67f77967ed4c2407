//! A job as a resource of one of Kubeflow's operators. Its pods run what a Job's would.

use oarlock_types::{Operator, variables};
use serde_json::{Map, Value, json};

use super::manifests::{Manifests, merge};
use crate::Group;

/// The runtime that Kubeflow Trainer ships for PyTorch, and the name of its job and its container.
const RUNTIME: &str = "torch-distributed";
const NODE: &str = "node";
/// All that a TrainJob can change of its runtime's pods.
const POD_PATCHES: [&str; 10] = [
    "affinity",
    "containers",
    "imagePullSecrets",
    "nodeSelector",
    "schedulingGates",
    "securityContext",
    "serviceAccountName",
    "terminationGracePeriodSeconds",
    "tolerations",
    "volumes",
];
const CONTAINER_PATCHES: [&str; 4] = ["env", "resources", "securityContext", "volumeMounts"];

fn only(table: &Value, keys: &[&str]) -> Value {
    keys.iter()
        .filter_map(|key| Some((key.to_string(), table.get(key)?.clone())))
        .collect::<Map<_, _>>()
        .into()
}

impl Manifests<'_> {
    /// The operator replaces a pod that a signal has ended, and no other.
    fn replicas(&self, group: &Group, count: u32, container: &str) -> Result<Value, String> {
        let mut pod = self.pod(group, container, &[])?;
        pod.as_object_mut().and_then(|pod| pod.shift_remove("restartPolicy"));
        Ok(json!({"replicas": count, "restartPolicy": "ExitCode", "template": self.template(pod)}))
    }

    fn pytorch_job(&self, group: &Group) -> Result<Value, String> {
        let mut replicas = json!({"Master": self.replicas(group, 1, "pytorch")?});
        if group.nodes > 1 {
            replicas["Worker"] = self.replicas(group, group.nodes - 1, "pytorch")?;
        }
        Ok(json!({"nprocPerNode": self.needs.ranks_per_node.to_string(), "pytorchReplicaSpecs": replicas}))
    }

    fn tf_job(&self) -> Result<Value, String> {
        let role = |group: &Group| {
            let name = match &*group.role {
                "chief" => "Chief",
                "ps" => "PS",
                "evaluator" => "Evaluator",
                _ => "Worker",
            };
            Ok((name.into(), self.replicas(group, group.nodes, "tensorflow")?))
        };
        let replicas = self.needs.groups.iter().map(role).collect::<Result<Map<_, _>, String>>()?;
        Ok(json!({"tfReplicaSpecs": replicas}))
    }

    fn train_job(&self, group: &Group) -> Result<Value, String> {
        let tables = [
            ("pod", &self.profile.pod, &POD_PATCHES[..]),
            ("container", &self.profile.container, &CONTAINER_PATCHES),
        ];
        for (table, own, known) in tables {
            if let Some(key) = own.keys().find(|key| !known.contains(&key.as_str())) {
                return Err(format!(
                    "a TrainJob cannot take the profile's {table}.{key}; it takes {}",
                    known.join(", ")
                ));
            }
        }
        let mut pod = self.pod(group, NODE, &[])?;
        let container = pod["containers"][0].take();
        pod["containers"][0] = only(&container, &["name", "securityContext", "volumeMounts"]);
        let job = json!({"name": NODE, "template": {"spec": {"template": self.template(only(&pod, &POD_PATCHES))}}});
        let mut trainer = only(&container, &["image", "command", "args", "env"]);
        let size = json!({
            "numNodes": group.nodes,
            "numProcPerNode": self.needs.ranks_per_node,
            "resourcesPerNode": container["resources"],
        });
        // Its runtime starts a failed container again, which must not be taken for a new run.
        let uid = json!({"fieldRef": {"fieldPath": "metadata.labels['batch.kubernetes.io/controller-uid']"}});
        merge(&mut trainer, json!({"env": [{"name": variables::POD_OWNER, "valueFrom": uid}]}));
        merge(&mut trainer, size);
        let patch = json!({"template": {"spec": {"replicatedJobs": [job]}}});
        Ok(json!({
            "runtimeRef": {"name": RUNTIME},
            "trainer": trainer,
            "runtimePatches": [{"manager": "oarlock/compile", "trainingRuntimeSpec": patch}],
        }))
    }

    pub fn for_operator(&self, operator: Operator) -> Result<Value, String> {
        let is_tensorflow = self.needs.packs;
        let (version, spec) = match (operator, &self.needs.groups[..]) {
            (Operator::TFJob, _) if is_tensorflow => ("kubeflow.org/v1", self.tf_job()?),
            (Operator::TFJob, _) => {
                return Err("a TFJob needs gang=TensorFlow(...); try --to pytorchjob".into());
            }
            (Operator::PyTorchJob, [group]) if !is_tensorflow => {
                ("kubeflow.org/v1", self.pytorch_job(group)?)
            }
            (Operator::TrainJob, [group]) if !is_tensorflow => {
                ("trainer.kubeflow.org/v1alpha1", self.train_job(group)?)
            }
            _ => return Err("its gang is TensorFlow's; use --to tfjob".into()),
        };
        let metadata = self.metadata(self.name, json!({}));
        Ok(
            json!({"apiVersion": version, "kind": format!("{operator:?}"), "metadata": metadata, "spec": spec}),
        )
    }
}
