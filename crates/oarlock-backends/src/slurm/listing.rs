//! The states of a user's jobs, as `squeue` and `sacct` give them.

use std::collections::HashMap;
use std::io;

use oarlock_types::SlurmJob;

use super::commands::{answer, command_for};

/// A cluster and a user.
pub(super) type Owner = (String, u32);

/// By job, its state and the reason for that.
pub(super) type Listing = HashMap<String, (String, String)>;

pub(super) fn owner(job: &SlurmJob) -> Owner {
    (job.cluster.clone(), job.user)
}

fn parse(reply: &str) -> Listing {
    let row = |line: &str| {
        let mut fields = line.splitn(3, '|').map(str::trim);
        // `sacct` says "CANCELLED by 1000".
        let (id, state) = (fields.next()?, fields.next()?.split(' ').next()?);
        Some((id.into(), (state.into(), fields.next().unwrap_or_default().into())))
    };
    reply.lines().filter_map(row).collect()
}

pub(super) fn list((cluster, user): &Owner) -> io::Result<Listing> {
    let mut squeue = command_for("squeue", cluster);
    squeue.args([
        "--noheader",
        "--all",
        "--array",
        "--states=all",
        "--format=%i|%T|%r",
        &format!("--user={user}"),
    ]);
    answer(&mut squeue).map(|reply| parse(&reply))
}

/// Of jobs that `squeue` has forgotten. Not every cluster keeps accounts.
pub(super) fn recall(cluster: &str, ids: &[&str]) -> Listing {
    let mut sacct = command_for("sacct", cluster);
    sacct.args([
        "--noheader",
        "--allocations",
        "--parsable2",
        "--format=JobID,State",
        "--jobs",
        &ids.join(","),
    ]);
    let mut listing =
        if ids.is_empty() { Listing::new() } else { parse(&answer(&mut sacct).unwrap_or_default()) };
    // Accounts lag, and may never learn of an end.
    listing.retain(|_, (state, _)| !["PENDING", "RUNNING", "REQUEUED"].contains(&state.as_str()));
    listing
}
