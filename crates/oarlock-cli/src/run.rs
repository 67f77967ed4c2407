//! `oarlock run`, `resume`, `scale`, `compile` and `doctor`. They call tasks, so Python takes over once the options are read.

use oarlock_driver::cluster::Venue;
use serde::Serialize;

use crate::Error;

#[derive(clap::Args, Serialize)]
pub(crate) struct Options {
    /// Use this profile of oarlock.toml
    #[arg(long, value_name = "PROFILE")]
    on: Option<String>,
    /// Print the run's id, and let it go on in the background
    #[arg(long)]
    detach: bool,
    /// Print one JSON object, and everything else on standard error
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args, Serialize)]
#[command(after_help = "`oarlock run FILE NAME --help` lists the inputs of NAME.")]
pub(crate) struct RunArgs {
    #[command(flatten)]
    #[serde(flatten)]
    options: Options,
    /// Inputs in YAML, TOML or JSON; flags win over them
    #[arg(long, value_name = "FILE")]
    config: Option<String>,
    /// Say what is cached and what would run, print a cluster's script or manifests, and run no task
    #[arg(long, conflicts_with = "detach")]
    dry_run: bool,
    /// Run every task, and replace its cached result
    #[arg(long)]
    no_cache: bool,
    /// The Python file, a workflow or task in it, and its inputs: --epochs 5, or --hp.lr 0.1 for a field
    #[arg(
        required = true,
        trailing_var_arg = true,
        allow_hyphen_values = true,
        value_name = "FILE NAME [--INPUT VALUE]"
    )]
    words: Vec<String>,
    /// The options that stood among the inputs.
    #[arg(skip)]
    late: Vec<&'static str>,
}

#[derive(clap::Args, Serialize)]
pub(crate) struct ResumeArgs {
    /// A run's id, the start of one, or `last`
    run: String,
    /// Drop the checkpoints of its jobs, so that unfinished training starts again
    #[arg(long)]
    fresh: bool,
    #[command(flatten)]
    #[serde(flatten)]
    options: Options,
}

#[derive(clap::Args, Serialize)]
#[command(override_usage = "oarlock scale FILE NAME --nodes N,... [OPTIONS] [--INPUT VALUE]...")]
#[command(after_help = "\
Options, before FILE or among the inputs:
      --nodes <N,...>            The numbers of nodes, or of TensorFlow's workers
      --vary <INPUT=VALUE,...>   An input to take each of these values, such as strategy=ddp,fsdp
      --repeat <N>               Run each case this often, and take the median [default: 1]
      --out <PATH>               Write PATH.csv and PATH.svg [default: scale-NAME]
      --config <FILE>            Inputs in YAML, TOML or JSON
      --on <PROFILE>             Use this profile of oarlock.toml
      --json                     Print one JSON object, and everything else on standard error")]
pub(crate) struct ScaleArgs {
    /// The Python file, a task in it that has a gang, and its inputs as for `run`
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true, value_name = "FILE NAME")]
    words: Vec<String>,
}

#[derive(clap::Args, Serialize)]
#[command(override_usage = "oarlock compile FILE NAME --to FORM [OPTIONS] [--INPUT VALUE]...")]
#[command(after_help = "\
Options, before FILE or among the inputs:
      --to <FORM>        graph or mermaid: a workflow's jobs and edges; kfp: a Kubeflow pipeline;
                         pytorchjob, tfjob or trainjob: a task as a resource of that operator
      --config <FILE>    Inputs in YAML, TOML or JSON
      --on <PROFILE>     The Kubernetes profile with the store, the image and the pods' settings")]
pub(crate) struct CompileArgs {
    /// The Python file, a workflow or task in it, and its inputs as for `run`
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true, value_name = "FILE NAME")]
    words: Vec<String>,
}

#[derive(clap::Args, Serialize)]
pub(crate) struct DoctorArgs {
    /// Check this profile of oarlock.toml
    #[arg(long, value_name = "PROFILE")]
    on: Option<String>,
    /// How many nodes to check
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
    nodes: u32,
    /// Print one JSON object, and everything else on standard error
    #[arg(long)]
    json: bool,
}

/// What `oarlock._command` is to do.
#[derive(Serialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub(crate) enum ForPython {
    Run(RunArgs),
    Resume(ResumeArgs),
    Scale(ScaleArgs),
    Compile(CompileArgs),
    Doctor(DoctorArgs),
}

impl ForPython {
    /// With `queues`, which says that jobs wait in a cluster's queue. The driver reports a faulty profile.
    pub(crate) fn to_json(&self) -> String {
        let mut json = serde_json::json!(self);
        let venue = || Venue::of(&oarlock_store::profile(json["on"].as_str()).ok()?);
        json["queues"] = (json["detach"] == true && venue().is_some_and(|venue| venue.queues())).into();
        json.to_string()
    }
}

impl ResumeArgs {
    /// A run goes on where it ran, unless the user names another place or this checkout lacks its profile.
    pub(crate) fn where_it_ran(mut self) -> Self {
        let earlier = || {
            let chosen =
                oarlock_store::profile(self.options.on.as_deref()).ok().filter(|it| it.name.is_none())?;
            let store = oarlock_store::Store::open(chosen.location().ok()?).ok()?;
            let name = store.find(&self.run).ok()?.view().ok()?.beginning.origin?.profile?;
            (oarlock_store::locate(Some(&name)).ok()?.place == store.location.place).then_some(name)
        };
        self.options.on = earlier().or(self.options.on);
        self
    }

    pub(crate) fn drop_checkpoints(&self) -> Result<(), Error> {
        if !self.fresh {
            return Ok(());
        }
        let store = oarlock_store::Store::open(oarlock_store::locate(self.options.on.as_deref())?)?;
        let found = crate::lookup::Found::new(&store, &self.run)?;
        let refusal = match &found.view {
            _ if found.job.is_some() => "is a job, and only a run can be resumed",
            view if view.beginning.origin.is_none() => "is a launched script, which cannot be resumed",
            view if !view.status.has_ended() => "has not ended; `oarlock cancel` stops it",
            view => {
                let mut unfinished =
                    view.all_jobs().filter(|job| job.status != oarlock_store::Status::Succeeded);
                return Ok(unfinished.try_for_each(|job| found.run.drop_checkpoints(&job.id))?);
            }
        };
        Err(Error::Usage(format!("{} {refusal}", found.id())))
    }
}

impl RunArgs {
    /// People put options last, too. Those that matter before the file is loaded are taken out here, up to a `--`.
    pub(crate) fn gather_options(mut self) -> Result<Self, Error> {
        let mut words = std::mem::take(&mut self.words).into_iter();
        while let Some(word) = words.next() {
            let (name, value) =
                word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value.into())));
            let (name, flag) = match (name, value) {
                ("--json", None) => ("json", &mut self.options.json),
                ("--detach", None) => ("detach", &mut self.options.detach),
                ("--dry-run", None) => ("dry_run", &mut self.dry_run),
                ("--no-cache", None) => ("cache", &mut self.no_cache),
                ("--on", value) => {
                    self.options.on = Some(
                        value.or_else(|| words.next()).ok_or(Error::Usage("--on needs a profile".into()))?,
                    );
                    ("on", &mut true)
                }
                _ => {
                    let rest = if word == "--" { words.by_ref().collect() } else { Vec::new() };
                    self.words.extend([word].into_iter().chain(rest));
                    continue;
                }
            };
            *flag = true;
            self.late.push(name);
        }
        match self.words.first() {
            _ if self.dry_run && self.options.detach => {
                Err(Error::Usage("--dry-run and --detach cannot be used together".into()))
            }
            Some(file) if file.starts_with('-') => Err(Error::Usage(format!(
                "`oarlock run` has no option {file}; inputs come after FILE and NAME"
            ))),
            Some(_) => Ok(self),
            None => Err(Error::Usage("name the file to run".into())),
        }
    }
}
