//! One namespace of one cluster. Every call here blocks.

use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use kube::api::{DeleteParams, DynamicObject, GroupVersionKind, ListParams, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{ApiResource, Request};
use kube::{Client, Config};
use oarlock_types::{KubernetesJob, KubernetesProfile, innermost};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::fate::Death;
use super::manifests::JOB;

const PATIENCE: Duration = Duration::from_secs(30);
/// Before each try to make an object.
const PAUSES: [Duration; 4] =
    [Duration::ZERO, Duration::from_millis(200), Duration::from_secs(1), Duration::from_secs(4)];
/// The smallest Role, by group and resource.
const RIGHTS: [(&str, &str, &[&str]); 4] = [
    ("batch", "jobs", &["create", "delete", "list", "watch"]),
    ("", "pods", &["list", "watch"]),
    ("", "services", &["create"]),
    ("", "events", &["list", "watch"]),
];

pub(super) fn runtime() -> io::Result<&'static Runtime> {
    static RUNTIME: LazyLock<io::Result<Runtime>> =
        LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build());
    RUNTIME.as_ref().map_err(|error| io::Error::other(error.to_string()))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Job,
    Pod,
    Event,
}

#[derive(Clone)]
pub struct Api {
    client: Client,
    pub namespace: String,
    pub server: String,
    context: Option<String>,
}

fn kubeconfig() -> io::Result<Kubeconfig> {
    Kubeconfig::read().map_err(|error| io::Error::other(format!("{error}; KUBECONFIG names another file")))
}

impl Api {
    /// In one of Oarlock's pods, that pod's cluster.
    pub fn of_profile(profile: &KubernetesProfile) -> io::Result<Self> {
        let (config, server, context) = match oarlock_store::heritage() {
            Some(heritage) => (Config::incluster().map_err(io::Error::other)?, heritage.server, None),
            None => match kubeconfig() {
                Ok(file) => {
                    let context = profile.context.clone().or(file.current_context.clone());
                    let options = KubeConfigOptions { context: context.clone(), ..Default::default() };
                    let config = runtime()?.block_on(Config::from_custom_kubeconfig(file, &options));
                    (
                        config.map_err(|error| io::Error::other(format!("the kubeconfig: {error}")))?,
                        None,
                        context,
                    )
                }
                // As in a notebook's pod.
                Err(error) => (Config::incluster().map_err(|_| error)?, None, None),
            },
        };
        let server = server.unwrap_or(config.cluster_url.to_string());
        let namespace = profile.namespace.clone().unwrap_or(config.default_namespace.clone());
        let _entered = runtime()?.enter();
        let client =
            Client::try_from(config).map_err(|error| io::Error::other(format!("{server}: {error}")))?;
        Ok(Self { client, namespace, server, context: context.or(profile.context.clone()) })
    }

    /// Another cluster would say that the job is gone.
    pub(super) fn of_job(job: &KubernetesJob) -> io::Result<Self> {
        let file = kubeconfig().unwrap_or_default();
        let leads_there = |cluster: &str| {
            let servers = file.clusters.iter().filter(|each| each.name == cluster);
            let mut servers = servers.filter_map(|each| each.cluster.as_ref()?.server.as_ref());
            servers.any(|server| server.trim_end_matches('/') == job.server.trim_end_matches('/'))
        };
        let contexts = file
            .contexts
            .iter()
            .filter(|each| each.context.as_ref().is_some_and(|it| leads_there(&it.cluster)));
        let context =
            contexts.map(|each| each.name.clone()).min_by_key(|name| Some(name) != job.context.as_ref());
        let namespace = Some(job.namespace.clone());
        let api = Self::of_profile(&KubernetesProfile { context, namespace, ..Default::default() })?;
        let elsewhere = || io::Error::other(format!("no context leads to {}", job.server));
        (api.server == job.server).then_some(api).ok_or_else(elsewhere)
    }

    pub(super) fn of(&self, kind: Kind) -> kube::Api<DynamicObject> {
        let kind =
            GroupVersionKind::gvk(if kind == Kind::Job { "batch" } else { "" }, "v1", &format!("{kind:?}"));
        kube::Api::namespaced_with(self.client.clone(), &self.namespace, &ApiResource::from_gvk(&kind))
    }

    /// An error is in the server's own words.
    fn wait<T>(&self, request: impl Future<Output = kube::Result<T>>) -> io::Result<T> {
        match runtime()?.block_on(async { tokio::time::timeout(PATIENCE, request).await }) {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => Err(io::Error::new(
                match status.code {
                    401 | 403 => io::ErrorKind::PermissionDenied,
                    404 => io::ErrorKind::NotFound,
                    409 if status.reason == "AlreadyExists" => io::ErrorKind::AlreadyExists,
                    // A conflict is over a quota, which others are drawing on too.
                    409 | 429 | 500.. => io::ErrorKind::ResourceBusy,
                    _ => io::ErrorKind::Other,
                },
                status.message,
            )),
            Ok(Err(error)) => {
                Err(io::Error::other(format!("cannot reach {}: {}", self.server, innermost(&error))))
            }
            Err(_) => Err(io::Error::other(format!("{} does not answer", self.server))),
        }
    }

    /// By default the server would drop a misspelt field.
    fn post(&self, path: &str, object: &Value) -> io::Result<Value> {
        let params = PostParams { dry_run: false, field_manager: Some("oarlock".into()) };
        let mut request =
            Request::new(path).create(&params, serde_json::to_vec(object)?).map_err(io::Error::other)?;
        *request.uri_mut() =
            format!("{}&fieldValidation=Strict", request.uri()).parse().map_err(io::Error::other)?;
        self.wait(self.client.request(request))
    }

    /// The first object owns the others, so that they go when it does.
    pub fn create(&self, name: &str, objects: Vec<Value>) -> io::Result<KubernetesJob> {
        let mut owner = Value::Null;
        for mut object in objects {
            let path = match object["kind"].as_str() {
                Some("Job") => format!("/apis/batch/v1/namespaces/{}/jobs", self.namespace),
                _ => format!("/api/v1/namespaces/{}/services", self.namespace),
            };
            object["metadata"]["ownerReferences"] = owner.clone();
            let mut answers =
                PAUSES.into_iter().map(|pause| (std::thread::sleep(pause), self.post(&path, &object)).1);
            let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::ResourceBusy;
            let made = match answers
                .find(|it| !it.as_ref().is_err_and(is_busy))
                .unwrap_or_else(|| self.post(&path, &object))
            {
                // By an earlier try, or a submitter that died before it could say so. The name is this job's alone.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => self
                    .list(Kind::Job, name)?
                    .into_iter()
                    .find(|job| job["metadata"]["name"] == name)
                    .ok_or(error)?,
                // A request that timed out may have been carried out.
                made => made.inspect_err(|_| drop(self.delete(name)))?,
            };
            if owner.is_null() {
                owner = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": made["metadata"]["uid"]}]);
            }
        }
        let (namespace, server, context) =
            (self.namespace.clone(), self.server.clone(), self.context.clone());
        Ok(KubernetesJob { name: name.into(), namespace, server, context })
    }

    /// Its pods get SIGTERM, and their grace period.
    pub fn delete(&self, name: &str) -> io::Result<()> {
        match self.wait(self.of(Kind::Job).delete(name, &DeleteParams::background())) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    fn labelled(name: &str) -> ListParams {
        ListParams::default().labels(&format!("{JOB}={name}"))
    }

    pub(super) fn list(&self, kind: Kind, name: &str) -> io::Result<Vec<Value>> {
        Ok(self.wait(self.of(kind).list(&Self::labelled(name)))?.iter().map(|each| json!(each)).collect())
    }

    pub fn has(&self, name: &str) -> io::Result<bool> {
        Ok(self.list(Kind::Job, name)?.iter().any(|job| job["metadata"]["deletionTimestamp"].is_null()))
    }

    /// Of the pods of the job `name`.
    pub fn deaths(&self, name: &str) -> io::Result<Vec<Death>> {
        Ok(self.list(Kind::Pod, name)?.iter().filter_map(Death::of).collect())
    }

    pub fn version(&self) -> io::Result<String> {
        Ok(self.wait(self.client.apiserver_version())?.git_version)
    }

    pub fn missing_rights(&self) -> io::Result<Vec<String>> {
        let mut missing = Vec::new();
        for (group, resource, verbs) in RIGHTS {
            for verb in verbs {
                let asked =
                    json!({"namespace": self.namespace, "group": group, "resource": resource, "verb": verb});
                let review = json!({"spec": {"resourceAttributes": asked}});
                let answer = self.post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", &review)?;
                missing.extend((answer["status"]["allowed"] != true).then(|| format!("{verb} {resource}")));
            }
        }
        Ok(missing)
    }
}
