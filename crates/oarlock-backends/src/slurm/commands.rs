//! Runs Slurm's commands.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use oarlock_types::{SlurmJob, SlurmProfile, variables};

/// These say how to reach Slurm or who pays. The others with such prefixes describe a job that we are in, or are
/// filters and formats that would change a command's answer.
const KEPT: [&str; 11] = [
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_JWT",
    "SLURM_CLUSTERS",
    "SBATCH_ACCOUNT",
    "SBATCH_PARTITION",
    "SBATCH_QOS",
    "SBATCH_TIMELIMIT",
    "SBATCH_CONSTRAINT",
    "SBATCH_RESERVATION",
    "SBATCH_WCKEY",
];
const SLURMS_PREFIXES: [&str; 9] =
    ["SLURM", "SRUN_", "SBATCH_", "SALLOC_", "SQUEUE_", "SCANCEL_", "SACCT_", "PMI_", "PMIX_"];
/// What holds on this machine or for this process only.
const LOCAL: [&str; 7] = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    variables::DETACHED,
    variables::OWN_JOB,
    variables::SOURCES,
];
/// What a job's prolog or its script commonly sets for that job.
const OF_A_JOB: [&str; 5] = ["TMPDIR", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "MASTER_ADDR", "MASTER_PORT"];

pub(super) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    let is_in_job = std::env::var_os("SLURM_JOB_ID").is_some();
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let is_slurms =
            SLURMS_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !KEPT.contains(&&*name);
        if is_slurms || LOCAL.contains(&&*name) || (is_in_job && OF_A_JOB.contains(&&*name)) {
            command.env_remove(name);
        }
    }
    // Ctrl-C must not end an `sbatch` between its submitting a job and its saying which.
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// For jobs that may be another cluster's.
pub(super) fn command_for(program: &str, cluster: &str) -> Command {
    let mut command = command(program);
    command.args((cluster != cluster_name()).then(|| format!("--clusters={cluster}")));
    command
}

/// Its standard output. An error holds the command's own message.
pub(super) fn answer(command: &mut Command) -> io::Result<String> {
    let program = command.get_program().display().to_string();
    let mut child = command.spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound => io::Error::new(
            error.kind(),
            format!("there is no {program} on PATH; is this a Slurm cluster's login node?"),
        ),
        _ => io::Error::other(format!("{program}: {error}")),
    })?;
    let text = |stream: Option<&mut dyn Read>| {
        let mut bytes = Vec::new();
        stream.map(|stream| stream.read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).trim().to_owned()
    };
    let (output, errors) = std::thread::scope(|scope| {
        let errors = scope.spawn(|| text(child.stderr.as_mut().map(|stream| stream as _)));
        (text(child.stdout.as_mut().map(|stream| stream as _)), errors.join().unwrap_or_default())
    });
    // A driver that has agents reaps every child, and the status is then lost.
    match child.wait().map_or(errors.is_empty(), |status| status.success()) {
        true => Ok(output),
        false if errors.is_empty() => Err(io::Error::other(format!("{program} failed without a word"))),
        false => Err(io::Error::other(errors)),
    }
}

/// Empty where Slurm cannot say.
pub(super) fn cluster_name() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        let config = || answer(command("scontrol").args(["show", "config"])).unwrap_or_default();
        let asked = || {
            config()
                .lines()
                .find_map(|line| Some(line.strip_prefix("ClusterName")?.split_once('=')?.1.trim().into()))
        };
        std::env::var("SLURM_CLUSTER_NAME").ok().or_else(asked).unwrap_or_default()
    });
    &NAME
}

pub struct Submission<'a> {
    pub profile: &'a SlurmProfile,
    /// Its output goes beside it, with the extensions `out` and `err`.
    pub script: &'a Path,
    pub args: &'a [&'a OsStr],
}

pub fn submit(Submission { profile, script, args }: Submission<'_>) -> io::Result<SlurmJob> {
    let mut sbatch = command("sbatch");
    // These would win over the script.
    let settings = [
        ("SBATCH_ACCOUNT", &profile.account),
        ("SBATCH_PARTITION", &profile.partition),
        ("SBATCH_QOS", &profile.qos),
        ("SBATCH_TIMELIMIT", &profile.time),
        ("SBATCH_CONSTRAINT", &profile.constraint),
    ];
    settings.iter().filter(|(_, value)| value.is_some()).for_each(|(name, _)| _ = sbatch.env_remove(name));
    // Slurm expands % in these names, unless they have a backslash, which it takes for an escape.
    let stem = script.with_extension("").display().to_string();
    let stem = if stem.contains('\\') { stem.replace('\\', r"\\") } else { stem.replace('%', "%%") };
    sbatch.args(["--parsable", &format!("--output={stem}.out"), &format!("--error={stem}.err")]);
    sbatch.arg(script).args(args);
    let (reply, here) = std::thread::scope(|scope| {
        scope.spawn(cluster_name);
        (answer(&mut sbatch), cluster_name())
    });
    let refused = |error: String| io::Error::other(format!("{error}\n\n  script: {}", script.display()));
    let reply = reply.map_err(|error| refused(error.to_string()))?;
    // A site's wrapper may print more.
    let is_id = |(id, _): &(&str, &str)| id.parse::<u64>().is_ok();
    let (id, cluster) =
        (reply.lines().rev().map(|line| line.split_once(';').unwrap_or((line, here))).find(is_id))
            .ok_or_else(|| refused(format!("sbatch gave no job's id, but said: {reply}")))?;
    let user = rustix::process::getuid().as_raw();
    Ok(SlurmJob { id: id.into(), cluster: cluster.into(), user, errors: script.with_extension("err") })
}

pub fn requeue(id: &str) -> io::Result<()> {
    answer(command("scontrol").args(["requeue", id])).map(drop)
}

pub fn cancel(id: &str) -> io::Result<()> {
    answer(command("scancel").arg(id)).map(drop)
}
