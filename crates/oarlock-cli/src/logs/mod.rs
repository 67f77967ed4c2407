//! `oarlock logs`.

mod json;
mod text;

use std::collections::HashMap;
use std::io::{self, Write};

use oarlock_store::{Chunk, LogReader};
use oarlock_types::{Source, counted, short_job_id, split_job_id};

use self::json::Json;
use self::text::Text;
use crate::Error;
use crate::lookup::{Found, Target};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    target: Target,
    /// Keep printing until the run ends
    #[arg(short, long)]
    follow: bool,
    /// Only this rank; takes a list such as 0,3
    #[arg(long, value_name = "N", value_delimiter = ',')]
    rank: Vec<u32>,
    /// Only this attempt, counted from 0
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// Print one JSON list of lines
    #[arg(long)]
    json: bool,
}

/// Whose output a chunk is: a job's, or the workflow's own.
#[derive(Default)]
struct Author {
    number: usize,
    job: Option<String>,
    /// Set where several jobs are printed.
    name: Option<String>,
    has_ranks: bool,
}

trait Printer {
    fn chunk(&mut self, author: &Author, chunk: &Chunk) -> io::Result<()>;
    /// All that is stored so far has been given.
    fn caught_up(&mut self) -> io::Result<()>;
    fn finish(&mut self) -> io::Result<()>;
}

pub(crate) fn run(args: &Args) -> Result<(), Error> {
    let found = args.target.find()?;
    let run = &found.view;
    let attempts = run.jobs.iter().flat_map(|job| &job.attempts);
    let size = attempts.clone().map(|attempt| attempt.world_size).max();
    let tries = attempts.map(|attempt| attempt.attempt + 1).max().unwrap_or(0);
    if let Some((rank, size)) = args.rank.iter().max().zip(size).filter(|(rank, size)| *rank >= size) {
        return Err(Error::Usage(format!("there is no rank {rank}: the job has {}", counted(size, "rank"))));
    }
    if let Some(attempt) = args.attempt.filter(|attempt| *attempt >= tries && run.status.has_ended()) {
        return Err(Error::Usage(format!(
            "there is no attempt {attempt}: the job had {}, counted from 0",
            counted(tries, "attempt")
        )));
    }
    if let Some(from) =
        run.jobs.first().and_then(|job| job.cached_from.as_ref()).filter(|_| run.jobs.len() == 1)
    {
        writeln!(
            io::stderr(),
            "oarlock: the result came from the cache; job {} has the logs",
            short_job_id(from)
        )?;
    }
    if args.json {
        return print(args, found, Json::new(io::BufWriter::new(io::stdout().lock())));
    }
    print(args, found, Text::new(args.attempt.unwrap_or(0))?)
}

/// By their ids without the run's.
fn authors(args: &Args, found: &Found) -> HashMap<String, Author> {
    let is_one = found.job.is_some() || (found.view.beginning.is_job && found.view.jobs.len() == 1);
    let mut counts = HashMap::new();
    let authors = found.view.all_jobs().map(|job| {
        let count = *counts.entry(&job.task).and_modify(|count| *count += 1).or_insert(1);
        let name = if count == 1 { job.task.clone() } else { format!("{} #{count}", job.task) };
        let has_ranks = args.rank.len() != 1 && job.attempts.iter().any(|attempt| attempt.world_size > 1);
        let author =
            Author { number: 0, job: Some(job.id.clone()), name: (!is_one).then_some(name), has_ranks };
        (split_job_id(&job.id).1.to_owned(), author)
    });
    authors.collect()
}

fn print(args: &Args, mut found: Found, mut printer: impl Printer) -> Result<(), Error> {
    let only = found.job.as_ref().or(found
        .view
        .jobs
        .first()
        .map(|job| &job.id)
        .filter(|_| found.view.beginning.origin.is_none()));
    let mut reader = LogReader::new(&found.run, only.map(String::as_str));
    let wanted = |source: Source| {
        (args.rank.is_empty() || args.rank.contains(&source.rank))
            && args.attempt.is_none_or(|only| only == source.attempt)
    };
    let mut known: HashMap<String, Author> = HashMap::new();
    loop {
        // The view was read first, so the last reading of the logs comes after their last writing.
        let is_last = !args.follow || found.view.status.has_ended();
        let mut recorded = authors(args, &found);
        reader.read_new(|job, chunk| {
            if !known.contains_key(job) {
                // Its first output may have come since.
                if recorded.get(job).is_none_or(|author| !author.has_ranks)
                    && !is_last
                    && found.refresh().is_ok()
                {
                    recorded = authors(args, &found);
                }
                known.insert(
                    job.into(),
                    Author { number: known.len(), ..recorded.remove(job).unwrap_or_default() },
                );
            }
            if wanted(chunk.header.source) { printer.chunk(&known[job], &chunk) } else { Ok(()) }
        })?;
        if is_last {
            return Ok(printer.finish()?);
        }
        printer.caught_up()?;
        std::thread::sleep(found.run.store.poll_interval() / 2);
        found.refresh()?;
    }
}
