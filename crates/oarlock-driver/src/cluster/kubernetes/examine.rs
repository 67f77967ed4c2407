//! What `oarlock doctor` asks before it runs a job.

use oarlock_os::off_loop;
use oarlock_store::Store;
use serde_json::{Value, json};

use super::Submitter;

pub(super) const POD_ACCOUNT: &str = "A detached workflow, and a task that calls tasks, submit from a pod. Set \
    `serviceAccountName` in the profile's `pod` to an account that has the Role in docs/kubernetes.md.";
/// Where a Job's `backoffLimitPerIndex` and `podFailurePolicy` are both on by default.
const OLDEST: [u32; 2] = [1, 29];

fn finding(check: &str, found: Result<String, String>, fix: &str) -> Value {
    match found {
        Ok(message) => json!({"check": check, "status": "ok", "message": message}),
        Err(message) => json!({"check": check, "status": "problem", "message": message, "fix": fix}),
    }
}

impl Submitter {
    async fn access(&self) -> Result<String, String> {
        let api = self.api().await.map_err(|error| error.to_string())?.clone();
        let place = format!("at {}, namespace {}", api.server, api.namespace);
        let version = off_loop(move || api.version()).await.map_err(|error| error.to_string())?;
        let numbers: Vec<u32> =
            version.trim_start_matches('v').split('.').take(2).flat_map(str::parse).collect();
        match numbers[..] >= OLDEST[..] {
            true => Ok(format!("Kubernetes {version} {place}")),
            false => Err(format!("Kubernetes {version} is older than {}.{}", OLDEST[0], OLDEST[1])),
        }
    }

    /// In a pod, that pod's.
    pub(crate) async fn rights(&self) -> Result<String, String> {
        let api = self.api().await.map_err(|error| error.to_string())?.clone();
        match off_loop(move || api.missing_rights()).await.map_err(|error| error.to_string())? {
            missing if missing.is_empty() => Ok("all that Oarlock needs".into()),
            missing => Err(format!("this account may not {}", missing.join(", "))),
        }
    }

    pub(crate) async fn examine(&self, store: &Store) -> Vec<Value> {
        let access = self.access().await;
        let mut findings =
            vec![finding("access", access.clone(), "check the kubeconfig, and `context` in the profile")];
        if access.is_ok() {
            findings.push(finding(
                "rights",
                self.rights().await,
                "have it bound to the Role in docs/kubernetes.md",
            ));
        }
        findings.extend(
            self.unshared(store).map(|problem| finding("store", Err(problem), "see docs/kubernetes.md")),
        );
        if let Some(registry) = &self.profile.registry {
            let pushed = oarlock_image::check_push(registry).await.map_err(|error| error.to_string());
            let fix = "log in with `docker login`, and create the repository if the registry wants that";
            findings.push(finding("registry", pushed.map(|()| format!("{registry} takes pushes")), fix));
        }
        findings
    }
}
