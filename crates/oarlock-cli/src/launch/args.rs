//! torchrun's flags, in both of their spellings and with their `PET_*` variables.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{FalseyValueParser, TypedValueParser};
use oarlock_types::{Signal, StreamChoice, duration};

use super::values::{self, Procs, RendezvousConf};

const SIZE: &str = "Size";
const NODES: &str = "Several nodes";
const FAILURES: &str = "Restarts and stopping";
const PROGRAM: &str = "The program";
const OUTPUT: &str = "Output";

#[derive(Clone, clap::Args)]
#[command(infer_long_args = true, args_override_self = true, allow_negative_numbers = true)]
#[command(
    after_help = "Each of torchrun's flags also works with underscores, and as PET_ plus its name in capitals."
)]
pub(crate) struct Args {
    /// Use this profile of oarlock.toml
    #[arg(long, value_name = "PROFILE")]
    pub(super) on: Option<String>,
    /// Print the run's id, and let it go on in the background
    #[arg(long)]
    pub(super) detach: bool,
    /// Check the command line, say what would run or print the batch script, and run nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Run a Horovod script, in place of horovodrun
    #[arg(long, help_heading = PROGRAM)]
    pub(super) horovod: bool,

    /// Ranks on this node: a number, `gpu`, `cpu` or `auto`
    #[arg(long, alias = "nproc_per_node", env = "PET_NPROC_PER_NODE", hide_env = true, help_heading = SIZE)]
    #[arg(default_value = "1", value_name = "N", value_parser = values::procs)]
    pub(super) nproc_per_node: Procs,
    /// Nodes in the job: a number, or MIN:MAX [default: 1, or those of the Slurm allocation]
    #[arg(long, env = "PET_NNODES", hide_env = true, help_heading = SIZE)]
    #[arg(value_name = "N", value_parser = values::node_range)]
    pub(super) nnodes: Option<(u32, u32)>,
    /// Allow more ranks than CUDA_VISIBLE_DEVICES has devices
    #[arg(long, help_heading = SIZE)]
    pub(super) share_gpus: bool,
    /// Give each rank LOCAL_RANK=0 and only its own GPU
    #[arg(long, alias = "virtual_local_rank", env = "PET_VIRTUAL_LOCAL_RANK", hide_env = true, help_heading = SIZE)]
    #[arg(value_parser = FalseyValueParser::new())]
    pub(super) virtual_local_rank: bool,

    /// One node, on a free port, whatever the --rdzv flags say
    #[arg(long, env = "PET_STANDALONE", hide_env = true, help_heading = NODES, value_parser = FalseyValueParser::new())]
    pub(super) standalone: bool,
    /// `static` numbers nodes by --node-rank, `c10d` as they arrive
    #[arg(long, alias = "rdzv_backend", env = "PET_RDZV_BACKEND", hide_env = true, help_heading = NODES)]
    #[arg(default_value = "static", value_name = "NAME")]
    pub(super) rdzv_backend: String,
    /// Where the nodes meet: an address of one of them
    #[arg(long, alias = "rdzv_endpoint", env = "PET_RDZV_ENDPOINT", hide_env = true, help_heading = NODES)]
    #[arg(value_name = "HOST:PORT")]
    pub(super) rdzv_endpoint: Option<String>,
    /// The job's name, the same on every node
    #[arg(long, alias = "rdzv_id", env = "PET_RDZV_ID", hide_env = true, help_heading = NODES)]
    #[arg(default_value = "none", value_name = "ID")]
    pub(super) rdzv_id: String,
    /// Any of join_timeout, last_call_timeout, keep_alive_interval, keep_alive_max_attempt and is_host
    #[arg(long, alias = "rdzv_conf", env = "PET_RDZV_CONF", hide_env = true, help_heading = NODES)]
    #[arg(value_name = "KEY=VALUE,...", value_parser = values::rendezvous_conf)]
    pub(super) rdzv_conf: Option<RendezvousConf>,
    /// This node's number, for the static backend
    #[arg(long, alias = "node_rank", env = "PET_NODE_RANK", hide_env = true, help_heading = NODES)]
    #[arg(default_value = "0", value_name = "N")]
    pub(super) node_rank: u32,
    /// Node 0's address, for the static backend
    #[arg(long, alias = "master_addr", env = "PET_MASTER_ADDR", hide_env = true, help_heading = NODES)]
    #[arg(default_value = "127.0.0.1", value_name = "HOST")]
    pub(super) master_addr: String,
    /// Node 0's port, for the static backend [default: 29500, or a free one on a single node]
    #[arg(long, alias = "master_port", env = "PET_MASTER_PORT", hide_env = true, help_heading = NODES, value_name = "PORT")]
    pub(super) master_port: Option<u16>,

    /// How often to restart the whole gang after a failure
    #[arg(long, alias = "max_restarts", env = "PET_MAX_RESTARTS", hide_env = true, help_heading = FAILURES)]
    #[arg(default_value = "0", value_name = "N")]
    pub(super) max_restarts: u32,
    /// End an attempt that has made no progress for this long, such as 10m
    #[arg(long, alias = "stall_timeout", help_heading = FAILURES, value_name = "TIME", value_parser = values::positive_duration)]
    pub(super) stall_timeout: Option<Duration>,
    /// How long ranks have to stop before they are killed [default: 30]
    #[arg(long, alias = "shutdown_timeout", env = "PET_SHUTDOWN_TIMEOUT", hide_env = true, help_heading = FAILURES)]
    #[arg(value_name = "SECONDS", value_parser = duration::parse)]
    pub(super) shutdown_timeout: Option<Duration>,
    /// The signals that stop the job and are passed on to the ranks
    #[arg(long, alias = "signals_to_handle", env = "PET_SIGNALS_TO_HANDLE", hide_env = true, help_heading = FAILURES)]
    #[arg(default_value = "SIGTERM,SIGINT,SIGHUP,SIGQUIT", value_name = "NAMES")]
    #[arg(action = clap::ArgAction::Set, value_delimiter = ',', value_parser = values::signal)]
    pub(super) signals_to_handle: Vec<Signal>,

    /// Run SCRIPT as a module, like `python -m`
    #[arg(short, long, env = "PET_MODULE", hide_env = true, help_heading = PROGRAM, value_parser = FalseyValueParser::new())]
    pub(super) module: bool,
    /// Run SCRIPT as a program of its own
    #[arg(long, alias = "no_python", env = "PET_NO_PYTHON", hide_env = true, help_heading = PROGRAM)]
    #[arg(value_parser = FalseyValueParser::new())]
    pub(super) no_python: bool,
    /// Start every rank as a fresh interpreter
    #[arg(long, help_heading = PROGRAM)]
    pub(super) no_fork: bool,
    /// The ranks' ROLE_NAME
    #[arg(long, env = "PET_ROLE", hide_env = true, help_heading = PROGRAM, default_value = "default", value_name = "NAME")]
    pub(super) role: String,

    /// Show only these local ranks
    #[arg(long, alias = "local_ranks_filter", env = "PET_LOCAL_RANKS_FILTER", hide_env = true, help_heading = OUTPUT)]
    #[arg(value_name = "N,...", value_parser = values::ranks)]
    pub(super) local_ranks_filter: Option<BTreeSet<u32>>,
    /// Where --redirects and --tee write their files
    #[arg(long, alias = "log_dir", env = "PET_LOG_DIR", hide_env = true, help_heading = OUTPUT, value_name = "DIR")]
    #[arg(value_parser = clap::builder::OsStringValueParser::new().map(PathBuf::from))]
    pub(super) log_dir: Option<PathBuf>,
    /// Streams to write to files and not show: 1 is stdout, 2 stderr, 3 both; or by local rank, 0:1,1:3
    #[arg(short, long, env = "PET_REDIRECTS", hide_env = true, help_heading = OUTPUT)]
    #[arg(value_name = "STREAMS", value_parser = values::streams)]
    pub(super) redirects: Option<StreamChoice>,
    /// Streams to write to files and show with a prefix
    #[arg(short, long, env = "PET_TEE", hide_env = true, help_heading = OUTPUT)]
    #[arg(value_name = "STREAMS", value_parser = values::streams)]
    pub(super) tee: Option<StreamChoice>,
    /// That prefix, from ${role_name}, ${local_rank}, ${rank} and ${hostname}
    #[arg(long, alias = "log_line_prefix_template", env = "PET_LOG_LINE_PREFIX_TEMPLATE", hide_env = true)]
    #[arg(help_heading = OUTPUT, value_name = "TEXT")]
    pub(super) log_line_prefix_template: Option<String>,
    /// Copy teed stdout lines that hold one of these words to filtered_stdout.log
    #[arg(long, alias = "duplicate_stdout_filters", env = "PET_DUPLICATE_STDOUT_FILTERS", hide_env = true)]
    #[arg(help_heading = OUTPUT, value_name = "WORD,...")]
    pub(super) duplicate_stdout_filters: Option<String>,
    /// The same for stderr
    #[arg(long, alias = "duplicate_stderr_filters", env = "PET_DUPLICATE_STDERR_FILTERS", hide_env = true)]
    #[arg(help_heading = OUTPUT, value_name = "WORD,...")]
    pub(super) duplicate_stderr_filters: Option<String>,
    /// Print a completion script for `oarlock`
    #[arg(long, alias = "print_completion", help_heading = OUTPUT, value_name = "SHELL")]
    pub(super) print_completion: Option<clap_complete::Shell>,

    #[command(flatten)]
    pub(super) foreign: Foreign,

    /// The script, and its own arguments
    #[arg(value_name = "SCRIPT", trailing_var_arg = true, required_unless_present = "print_completion")]
    pub(super) command: Vec<OsString>,
}

/// Flags that steer parts of torchrun that Oarlock does not have.
#[derive(Clone, clap::Args)]
pub(super) struct Foreign {
    #[arg(long, alias = "run_path", env = "PET_RUN_PATH", hide = true, value_parser = FalseyValueParser::new())]
    pub(super) run_path: bool,
    #[arg(long, alias = "event_log_handler", env = "PET_EVENT_LOG_HANDLER", hide = true)]
    pub(super) event_log_handler: Option<String>,
    #[arg(long, alias = "logs_specs", hide = true)]
    pub(super) logs_specs: Option<String>,
    #[arg(long, alias = "numa_binding", hide = true)]
    pub(super) numa_binding: Option<String>,
    #[arg(long, alias = "monitor_interval", hide = true)]
    monitor_interval: Option<f64>,
    #[arg(long, alias = "start_method", hide = true, value_parser = ["spawn", "fork", "forkserver"])]
    start_method: Option<String>,
    #[arg(long, alias = "local_addr", hide = true)]
    local_addr: Option<String>,
    #[arg(long, alias = "exit_barrier_timeout", hide = true)]
    exit_barrier_timeout: Option<f64>,
}
