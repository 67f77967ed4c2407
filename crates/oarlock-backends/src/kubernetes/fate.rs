//! What the states of a job's objects mean.

use jiff::{SignedDuration, Timestamp};
use oarlock_types::{Failure, FailureKind, Standing};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::manifests::{EVICTED, FIRST_NODE, MIN_NODES};

/// Where a job's locker keeps them, by pod.
pub const DEATHS: &str = "deaths";
/// And why the job has failed, which outlasts its objects.
pub const VERDICT: &str = "verdict";
/// The first thing that a pod of the job stores there.
pub const BEGUN: &str = "bulletins/0";
/// Past its grace period, a pod that is still there has lost its node.
const OVERDUE: SignedDuration = SignedDuration::from_secs(60);
/// How late a shared volume may show the outcome of a job that has ended well.
const LATE_FILES: SignedDuration = SignedDuration::from_secs(45);
/// A registry's words for an image that no further try will bring.
const NO_SUCH_IMAGE: [&str; 7] = [
    "not found",
    "manifest unknown",
    "name unknown",
    "denied",
    "unauthorized",
    "forbidden",
    "no match for platform",
];

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}

fn number(value: &Value) -> u32 {
    text(value).parse().unwrap_or_default()
}

fn condition<'a>(object: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).find(|each| each["type"] == kind && each["status"] == status)
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["status"]["containerStatuses"]).chain(items(&pod["status"]["initContainerStatuses"]))
}

/// Why a pod did not run to its end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Death {
    pub pod: String,
    pub node_rank: u32,
    pub time: Timestamp,
    pub failure: Failure,
}

impl Death {
    pub(super) fn of(pod: &Value) -> Option<Self> {
        let (metadata, status) = (&pod["metadata"], &pod["status"]);
        let is_deleted = !metadata["deletionTimestamp"].is_null();
        if status["phase"] == "Succeeded" || !(is_deleted || status["phase"] == "Failed") {
            return None;
        }
        let mut ends = containers(pod).map(|each| &each["state"]["terminated"]);
        let end = ends
            .find(|end| end["exitCode"].as_i64().is_some_and(|status| status != 0))
            .unwrap_or(&Value::Null);
        let mut detail = "";
        let (kind, how) = match (condition(pod, "DisruptionTarget", "True"), end["exitCode"].as_i64()) {
            (Some(why), _) => {
                let is_lost = ["DeletionByTaintManager", "DeletionByPodGC"].contains(&text(&why["reason"]));
                let kind = if is_lost { FailureKind::NodeLost } else { FailureKind::Preempted };
                (kind, format!("was evicted ({}): {}", text(&why["reason"]), text(&why["message"])))
            }
            // As when it has used more disk than its limit.
            _ if status["reason"].is_string() => {
                let (reason, message) = (text(&status["reason"]), text(&status["message"]).trim_end());
                (FailureKind::NodeLost, format!("was ended ({reason}): {message}"))
            }
            // A container that once lost a process for memory says OOMKilled however it ends.
            (_, Some(137)) if end["reason"] == "OOMKilled" => {
                let limit = pod["spec"]["containers"][0]["resources"]["limits"]["memory"].as_str();
                let limit = limit
                    .map_or("it has no limit, so its node ran out".into(), |it| format!("its limit is {it}"));
                (FailureKind::Oom, format!("was killed for lack of memory (OOMKilled; {limit})"))
            }
            (_, Some(137)) if !is_deleted => (FailureKind::NodeLost, "was killed by SIGKILL".into()),
            (_, Some(status)) if status != 137 && status != i64::from(EVICTED) => {
                detail = text(&end["message"]).trim_end();
                (FailureKind::Startup, format!("exited with status {status} ({})", text(&end["reason"])))
            }
            _ => (FailureKind::Preempted, "was deleted".into()),
        };
        let (name, notes) = (text(&metadata["name"]), &metadata["annotations"]);
        let grace =
            SignedDuration::from_secs(metadata["deletionGracePeriodSeconds"].as_i64().unwrap_or_default());
        let deleted = time(&metadata["deletionTimestamp"]).map(|due| due - grace);
        Some(Self {
            pod: name.into(),
            node_rank: number(&notes[FIRST_NODE])
                + number(&notes["batch.kubernetes.io/job-completion-index"]),
            time: time(&end["finishedAt"]).or(deleted).or(time(&metadata["creationTimestamp"]))?,
            failure: Failure {
                node: Some(name.into()),
                detail: detail.into(),
                ..Failure::new(kind, format!("pod {name} {how}"))
            },
        })
    }
}

/// Why a pod has not started. An error will not pass.
fn hindrance(pod: &Value, warning: Option<&str>) -> Result<Option<String>, Box<Failure>> {
    if let Some(why) = condition(pod, "PodScheduled", "False") {
        return Ok(Some(format!("{}: {}", text(&why["reason"]), text(&why["message"]))));
    }
    let mut waits = containers(pod).map(|each| &each["state"]["waiting"]);
    let Some(wait) = waits.find(|wait| wait["message"].is_string()) else {
        return Ok(warning.map(String::from));
    };
    let (reason, mut message) = (text(&wait["reason"]), text(&wait["message"]));
    if reason == "ImagePullBackOff" {
        // Its own message need not repeat the cause.
        message = warning.unwrap_or(message);
    }
    let is_missing = NO_SUCH_IMAGE.iter().any(|words| message.to_lowercase().contains(words));
    if ["InvalidImageName", "ErrImageNeverPull"].contains(&reason)
        || (reason.contains("ImagePull") && is_missing)
    {
        let name = text(&pod["metadata"]["name"]);
        let failure =
            Failure::new(FailureKind::Startup, format!("pod {name} cannot get its image ({reason})"));
        return Err(Failure { detail: message.into(), ..failure }.into());
    }
    Ok(Some(format!("{reason}: {message}")))
}

/// `warning` gives an object's latest, by its name. Once a job `has_begun`, one pod that cannot start does not end it.
pub(super) fn standing<'a>(
    jobs: &[&Value],
    pods: &[&Value],
    warning: impl Fn(&str) -> Option<&'a str>,
    now: Timestamp,
    has_begun: bool,
) -> Standing {
    let name = |object: &Value| text(&object["metadata"]["name"]).to_owned();
    let is_stuck =
        |pod: &Value| time(&pod["metadata"]["deletionTimestamp"]).is_some_and(|due| now > due + OVERDUE);
    let count =
        |phase: &str| pods.iter().filter(|pod| pod["status"]["phase"] == phase && !is_stuck(pod)).count();
    let deaths = || pods.iter().filter_map(|pod| Death::of(pod));
    let Some(first) = jobs.first() else {
        return match (count("Running"), has_begun) {
            (0, true) => Standing::Cancelled("its Job was deleted".into()),
            (0, false) => Standing::Failed(Failure {
                detail: "It was deleted, or it failed with nobody watching. `oarlock doctor` tries a job, and says why.".into(),
                ..Failure::new(FailureKind::Startup, "its Job is gone, and no pod of it had started Oarlock")
            }),
            // They are still storing their last checkpoint.
            _ => Standing::Running,
        };
    };
    if let Some(why) = jobs.iter().find_map(|job| condition(job, "Failed", "True")) {
        let words = format!("its Job failed ({}): {}", text(&why["reason"]), text(&why["message"]));
        let death = deaths()
            .filter(|death| death.failure.kind != FailureKind::Preempted)
            .max_by_key(|death| death.time);
        return Standing::Failed(
            death.map_or(Failure::new(FailureKind::Startup, words), |death| death.failure),
        );
    }
    if jobs.iter().all(|job| time(&job["status"]["completionTime"]).is_some_and(|end| now > end + LATE_FILES))
    {
        return Standing::Forgotten(
            "its pods ended without recording an outcome; do they see the same store?".into(),
        );
    }
    let (mut reasons, mut failures) = (Vec::new(), Vec::new());
    for pod in pods.iter().filter(|pod| pod["status"]["phase"] == "Pending") {
        match hindrance(pod, warning(&name(pod))) {
            Ok(reason) => reasons.extend(reason),
            Err(failure) => failures.push(*failure),
        }
    }
    failures
        .extend(deaths().map(|death| death.failure).filter(|failure| failure.kind == FailureKind::Startup));
    if let Some(failure) = failures.first().filter(|_| !has_begun) {
        return Standing::Failed(failure.clone());
    }
    let stuck =
        "is on a node that does not answer, and is replaced once that is deleted or marked out of service";
    reasons.extend(pods.iter().filter(|pod| is_stuck(pod)).map(|pod| format!("pod {} {stuck}", name(pod))));
    reasons.extend(
        failures.iter().map(|it| format!("{}: {}", it.message, it.detail.lines().last().unwrap_or_default())),
    );
    if count("Running") + count("Succeeded") >= number(&first["metadata"]["annotations"][MIN_NODES]) as usize
    {
        return Standing::Running;
    }
    for job in jobs {
        if job["spec"]["suspend"] == true {
            reasons.push("Suspended: its queue has not admitted it".into());
        } else if job["status"]["active"].as_u64() < job["spec"]["parallelism"].as_u64() {
            reasons.extend(warning(&name(job)).map(String::from));
        }
    }
    Standing::Waiting(reasons.into_iter().next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn ended(status: Value, end: Value) -> Option<Failure> {
        let mut pod =
            json!({"metadata": {"name": "p", "creationTimestamp": "2027-01-01T00:00:00Z"}, "status": status});
        pod["status"]["phase"] = "Failed".into();
        pod["status"]["containerStatuses"] = json!([{"state": {"terminated": end}}]);
        Death::of(&pod).map(|death| death.failure)
    }

    #[test]
    fn only_what_the_cluster_takes_away_counts_as_a_preemption() {
        let disrupted = |reason| json!({"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": reason}]});
        let killed = || json!({"exitCode": 137, "reason": "Error"});
        let over_its_disk =
            json!({"reason": "Evicted", "message": "Pod ephemeral local storage usage exceeds"});
        for (status, end, kind) in [
            (disrupted("PreemptionByScheduler"), killed(), FailureKind::Preempted),
            (disrupted("TerminationByKubelet"), killed(), FailureKind::Preempted),
            (disrupted("DeletionByTaintManager"), Value::Null, FailureKind::NodeLost),
            (over_its_disk, json!({"exitCode": 143}), FailureKind::NodeLost),
            (json!({}), json!({"exitCode": 143, "reason": "OOMKilled"}), FailureKind::Preempted),
            (json!({}), json!({"exitCode": 137, "reason": "OOMKilled"}), FailureKind::Oom),
            (json!({}), killed(), FailureKind::NodeLost),
        ] {
            assert_eq!(ended(status.clone(), end).map(|failure| failure.kind), Some(kind), "{status}");
        }
    }

    #[test]
    fn a_job_that_has_begun_waits_out_a_bad_pod_and_names_a_lost_node() {
        let job = json!({"metadata": {"annotations": {MIN_NODES: "1"}}});
        let of = |pod: &Value, has_begun| standing(&[&job], &[pod], |_| None, Timestamp::MAX, has_begun);
        let waiting = json!({"reason": "ErrImagePull", "message": "401 Unauthorized"});
        let denied =
            json!({"status": {"phase": "Pending", "containerStatuses": [{"state": {"waiting": waiting}}]}});
        assert!(matches!(of(&denied, false), Standing::Failed(_)));
        assert!(
            matches!(of(&denied, true), Standing::Waiting(reason) if reason.contains("401 Unauthorized"))
        );
        let lost = json!({"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z"}, "status": {"phase": "Running"}});
        assert!(matches!(of(&lost, true), Standing::Waiting(reason) if reason.contains("does not answer")));
    }

    #[test]
    fn a_pull_is_given_up_only_for_an_answer_that_will_not_change() {
        let pulling = |message| {
            let waiting = json!({"reason": "ErrImagePull", "message": message});
            hindrance(&json!({"status": {"containerStatuses": [{"state": {"waiting": waiting}}]}}), None)
        };
        assert!(pulling("pull access denied, repository does not exist").is_err());
        assert!(pulling("429 Too Many Requests").is_ok_and(|reason| reason.is_some()));
        assert!(pulling("dial tcp: i/o timeout").is_ok());
    }
}
