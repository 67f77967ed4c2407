//! The commands that call tasks, which Python takes over once the options are read.

use clap::builder::NonEmptyStringValueParser;
use oarlock_driver::cluster::Venue;
use serde::Serialize;

use crate::among::Late;
use crate::{Error, Next};

#[derive(clap::Args, Serialize)]
pub(crate) struct Output {
    /// Print the run's id, and let it go on in the background
    #[arg(long)]
    detach: bool,
    /// Print one JSON object, and everything else on standard error
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args, Serialize)]
pub(crate) struct Call {
    /// Use this profile of oarlock.toml
    #[arg(long, value_name = "PROFILE", value_parser = NonEmptyStringValueParser::new())]
    on: Option<String>,
    /// Inputs in YAML, TOML or JSON; flags win over them
    #[arg(long, value_name = "FILE", value_parser = NonEmptyStringValueParser::new())]
    config: Option<String>,
    /// The Python file, a workflow or task in it, and its inputs: --epochs 5, or --hp.lr 0.1 for a field
    #[arg(
        required = true,
        trailing_var_arg = true,
        allow_hyphen_values = true,
        value_name = "FILE NAME [--INPUT VALUE]"
    )]
    words: Vec<String>,
}

#[derive(clap::Args, Serialize)]
#[command(after_help = "`oarlock run FILE NAME --help` lists the inputs of NAME.")]
pub(crate) struct RunArgs {
    #[command(flatten)]
    #[serde(flatten)]
    call: Call,
    #[command(flatten)]
    #[serde(flatten)]
    output: Output,
    /// Say what is cached and what would run, print a cluster's script or manifests, and run no task
    #[arg(long, conflicts_with = "detach")]
    dry_run: bool,
    /// Run every task, and replace its cached result
    #[arg(long)]
    no_cache: bool,
}

#[derive(clap::Args, Serialize)]
pub(crate) struct ResumeArgs {
    /// A run's id, the start of one, or `last`
    run: String,
    /// Drop the checkpoints of its jobs, so that unfinished training starts again
    #[arg(long)]
    fresh: bool,
    /// Use this profile of oarlock.toml
    #[arg(long, value_name = "PROFILE")]
    on: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    output: Output,
}

#[derive(Clone, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Form {
    /// A workflow's jobs and edges, as YAML
    Graph,
    /// The same, as a diagram
    Mermaid,
    /// A Kubeflow pipeline
    Kfp,
    /// A task, for Kubeflow's PyTorch operator
    Pytorchjob,
    /// A task, for its TensorFlow operator
    Tfjob,
    /// A task, for Kubeflow Trainer
    Trainjob,
}

#[derive(clap::Args, Serialize)]
#[command(
    after_help = "Options may also stand among the inputs. `oarlock compile FILE NAME --help` lists those."
)]
pub(crate) struct CompileArgs {
    /// What to print
    #[arg(long, required = true, value_name = "FORM")]
    to: Option<Form>,
    #[command(flatten)]
    #[serde(flatten)]
    call: Call,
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
    Scale(crate::scale::Args),
    Compile(CompileArgs),
    Doctor(DoctorArgs),
}

impl ForPython {
    /// `queues` says that jobs wait in a cluster's queue. The driver reports a faulty profile.
    pub(crate) fn next(&self, late: Late) -> Result<Next, Error> {
        let mut json = serde_json::json!(self);
        if let Some(file) = json["words"][0].as_str().filter(|file| file.starts_with('-')) {
            let command = json["command"].as_str().unwrap_or_default();
            return Err(Error::Usage(format!(
                "`oarlock {command}` has no option {file}; inputs come after FILE and NAME"
            )));
        }
        json["late"] = late.options.into();
        json["wants_help"] = late.wants_help.into();
        let venue = || Venue::of(&oarlock_store::profile(json["on"].as_str()).ok()?);
        json["queues"] = (json["detach"] == true && venue().is_some_and(|venue| venue.queues())).into();
        Ok(Next::Python(json.to_string()))
    }
}

impl ResumeArgs {
    /// A run goes on where it ran, unless the user names another place or this checkout lacks its profile.
    pub(crate) fn where_it_ran(mut self) -> Self {
        let earlier = || {
            let chosen = oarlock_store::profile(self.on.as_deref()).ok().filter(|it| it.name.is_none())?;
            let store = oarlock_store::Store::open(chosen.location().ok()?).ok()?;
            let name = store.find(&self.run).ok()?.view().ok()?.beginning.origin?.profile?;
            (oarlock_store::locate(Some(&name)).ok()?.place == store.location.place).then_some(name)
        };
        self.on = earlier().or(self.on);
        self
    }

    pub(crate) fn drop_checkpoints(&self) -> Result<(), Error> {
        if !self.fresh {
            return Ok(());
        }
        let store = oarlock_store::Store::open(oarlock_store::locate(self.on.as_deref())?)?;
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
