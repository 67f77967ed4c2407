//! Oarlock's own environment variables. `docs/reference.md` describes them.

pub const STORE: &str = "OARLOCK_STORE";
pub const ON: &str = "OARLOCK_ON";
pub const SHOW_RANKS: &str = "OARLOCK_SHOW_RANKS";
pub const STALL_WARNING: &str = "OARLOCK_STALL_WARNING";
pub const SECRET: &str = "OARLOCK_SECRET";
/// Set in ranks: what `oarlock.context()` returns, as JSON.
pub const CONTEXT: &str = "OARLOCK_CONTEXT";
/// Tells a starting interpreter how to reach its agent. Gone before user code runs.
pub const BOOT: &str = "OARLOCK_BOOT";
/// Tells a detached launcher to print its run's id and let go of the terminal. Gone before any rank starts.
pub const DETACHED: &str = "OARLOCK_DETACHED";
/// Set in the cluster jobs that Oarlock queues, to their id, which tells them from an allocation of the user's own.
pub const OWN_JOB: &str = "OARLOCK_OWN_JOB";
/// Set where a workflow's function runs on a cluster: the file with its source as it was submitted.
pub const SOURCES: &str = "OARLOCK_SOURCES";
/// Set in Oarlock's pods: the directory with their `Heritage`, and their mirror of a store on S3.
pub const POD: &str = "OARLOCK_POD";
/// These two are in a pod's manifest: its address, and the CPUs that it has asked for.
pub const POD_IP: &str = "OARLOCK_POD_IP";
pub const POD_CPUS: &str = "OARLOCK_POD_CPUS";
/// In an export's pod: what tells this use of the export from any other, where the operator has such a thing.
pub const POD_OWNER: &str = "OARLOCK_POD_OWNER";
/// Set in a built image, to the id of its `Image`.
pub const IMAGE: &str = "OARLOCK_IMAGE";

/// It would mean something else in a pod, or is a secret that pods have their own of.
pub fn is_of_machine(name: &str) -> bool {
    let names =
        "CUDA_VISIBLE_DEVICES HOME HOSTNAME KUBECONFIG PATH PWD PYTHONHOME PYTHONPATH SHELL TMPDIR USER";
    ["OARLOCK_", "AWS_", "LD_", "LC_", "XDG_"].iter().any(|start| name.starts_with(start))
        || names.split(' ').any(|each| each == name)
}
