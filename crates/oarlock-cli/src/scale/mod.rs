//! `oarlock scale`: its cases, which Python runs, and what is made of their times.

mod plot;
mod report;

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use rustix::fs::Access;
use serde::Serialize;

pub use self::report::{Measured, report};
use crate::Error;
use crate::run::Call;

const MOST_JOBS: usize = 1000;

/// The varied inputs' values, as they were typed.
type Case = serde_json::Map<String, serde_json::Value>;

#[derive(clap::Args, Serialize)]
#[command(
    after_help = "Options may also stand among the inputs. `oarlock scale FILE NAME --help` lists those."
)]
pub(crate) struct Args {
    /// The numbers of nodes, or of TensorFlow's workers
    #[arg(long, required = true, value_name = "N,...", value_delimiter = ',', value_parser = count)]
    nodes: Vec<NonZeroU32>,
    /// An input to take each of these values, such as strategy=ddp,fsdp
    #[arg(long, value_name = "INPUT=VALUE,...", value_parser = varied)]
    #[serde(skip)]
    vary: Vec<(String, Vec<String>)>,
    /// Run each case this often, and take the median
    #[arg(long, default_value = "1", value_name = "N", value_parser = count)]
    repeat: NonZeroU32,
    /// Write PATH.csv and PATH.svg [default: scale-NAME]
    #[arg(long, value_name = "PATH")]
    out: Option<String>,
    /// Print one JSON object, and everything else on standard error
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    #[serde(flatten)]
    call: Call,
    #[arg(skip)]
    cases: Vec<Case>,
}

fn count(text: &str) -> Result<NonZeroU32, &'static str> {
    text.trim().parse().or(Err("it is not a whole number above 0"))
}

fn varied(text: &str) -> Result<(String, Vec<String>), &'static str> {
    let split = text.split_once('=').filter(|(_, values)| !values.is_empty());
    let (name, values) = split.ok_or("name an input and its values, as in strategy=ddp,fsdp")?;
    Ok((name.into(), values.split(',').unique().map_into().collect()))
}

impl Args {
    pub(crate) fn with_cases(mut self) -> Result<Self, Error> {
        self.nodes = self.nodes.into_iter().sorted().dedup().collect();
        if let Some(name) = self.vary.iter().map(|(name, _)| name).duplicates().next() {
            return Err(Error::Usage(format!("--vary names {name} twice; give all its values at once")));
        }
        let counts = self.vary.iter().map(|(_, values)| values.len());
        if counts.chain([self.nodes.len()]).fold(self.repeat.get() as usize, usize::saturating_mul)
            > MOST_JOBS
        {
            return Err(Error::Usage(format!("that is more than {MOST_JOBS} jobs")));
        }
        let csv = PathBuf::from(format!("{}.csv", self.out.as_deref().unwrap_or("scale-NAME")));
        if rustix::fs::access(Path::new(".").join(&csv).with_file_name("."), Access::WRITE_OK).is_err() {
            let csv = csv.display();
            return Err(Error::Usage(format!(
                "--out: {csv} cannot be written; its directory is missing or read-only"
            )));
        }
        self.cases = (self.vary.iter())
            .map(|(name, values)| values.iter().map(|value| (name.clone(), value.as_str().into())))
            .multi_cartesian_product()
            .map(Case::from_iter)
            .collect();
        Ok(self)
    }
}
