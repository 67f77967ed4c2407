//! Who coordinates a launched script whose nodes have lost touch, and where.

use std::io;

use serde::{Deserialize, Serialize};

use crate::{Run, Store};

const TERMS: &str = "terms";
const SUCCESSORS: &str = "successors";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub host: String,
    pub port: u16,
}

impl std::fmt::Display for Seat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl Run {
    fn seat(&self, name: &str) -> io::Result<Option<Seat>> {
        let bytes = self.objects().get(&self.key(&format!("{TERMS}/{name}")))?;
        Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
    }

    /// Returns the seat of the first that asked.
    fn take_seat(&self, name: &str, seat: &Seat) -> io::Result<Seat> {
        self.objects().create(&self.key(&format!("{TERMS}/{name}")), &serde_json::to_vec(seat)?)?;
        self.seat(name)?.ok_or(io::ErrorKind::NotFound.into())
    }

    /// Whether the coordinator at `seat` is the one to go on. The first term is 0, and needs no claim.
    pub fn claim_term(&self, term: u32, seat: &Seat) -> io::Result<bool> {
        Ok(self.take_seat(&term.to_string(), seat)? == *seat)
    }

    /// The last term after `known`, if there has been one.
    pub fn later_term(&self, known: u32) -> io::Result<Option<Seat>> {
        let mut latest = None;
        for term in known + 1.. {
            let Some(seat) = self.seat(&term.to_string())? else { break };
            latest = Some(seat);
        }
        Ok(latest)
    }

    /// Where the nodes that have lost the coordinator of `term` gather, to claim the next.
    pub fn choose_heir(&self, term: u32, seat: &Seat) -> io::Result<Seat> {
        self.take_seat(&format!("heir-{term}"), seat)
    }
}

/// For launchers that start later, and know only the first coordinator's address. `meeting` is a hash.
impl Store {
    pub fn successor(&self, meeting: &str) -> io::Result<Option<Seat>> {
        Ok(self
            .objects
            .get(&format!("{SUCCESSORS}/{meeting}"))?
            .and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    pub fn set_successor(&self, meeting: &str, seat: Option<&Seat>) -> io::Result<()> {
        let key = format!("{SUCCESSORS}/{meeting}");
        match seat {
            Some(seat) => self.objects.put(&key, &serde_json::to_vec(seat)?),
            None => self.objects.delete(&[key]),
        }
    }
}
