//! The end of a job's logs, or the last of their lines that hold a text.

use std::io;

use oarlock_store::{Result, Sieve};
use regex::bytes::RegexBuilder;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::Site;

const MOST_LINES: usize = 20_000;

#[derive(Deserialize)]
pub(crate) struct Wanted {
    /// A job's whole id, or the run's for what its workflow printed.
    id: String,
    rank: Option<u32>,
    attempt: Option<u32>,
    #[serde(default)]
    search: String,
    lines: Option<usize>,
    /// The `bytes` of the last answer, which stands if the logs have not grown.
    seen: Option<u64>,
}

pub(crate) fn tail(site: &Site, wanted: Wanted) -> Result<Json> {
    let open = site.open(&wanted.id)?;
    let logs = open.run.logs(&wanted.id)?;
    if wanted.seen == Some(logs.bytes()) {
        return Ok(Json::Null);
    }
    let search = RegexBuilder::new(&regex::escape(&wanted.search)).case_insensitive(true).build();
    let search = search.map_err(io::Error::other)?;
    let tail = logs.tail(&Sieve {
        count: wanted.lines.unwrap_or(500).min(MOST_LINES),
        source: &|source| {
            wanted.rank.is_none_or(|only| only == source.rank)
                && wanted.attempt.is_none_or(|only| only == source.attempt)
        },
        text: &|line| search.is_match(line),
    })?;
    Ok(json!({"lines": tail.lines, "is_whole": tail.is_whole, "bytes": logs.bytes()}))
}
