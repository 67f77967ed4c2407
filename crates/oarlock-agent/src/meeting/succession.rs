//! Finds the coordinator again, or becomes it, once a launched script's nodes have lost touch.
//!
//! Any part of a divided gang may gather, but only the part that claims the next term in the store starts an
//! attempt. The other nodes join it when they can reach it.

use std::io;
use std::time::Duration;

use oarlock_os::off_loop;
use oarlock_store::{Run, Seat};
use oarlock_types::{Assignment, Failure, NodeSpec, Outcome, Predecessor, Rendezvous, Welcome};
use tokio::time::{Instant, sleep};

use super::{Error, Greeted, Meeting, coordinate, greet, network};
use crate::Notices;

/// What a coordinator needs in order to claim terms.
#[derive(Clone)]
pub(crate) struct Contest {
    pub(crate) run: Run,
    pub(crate) seat: Seat,
    pub(crate) term: u32,
    /// The coordinator that it is to replace, and gives way to if that can be reached after all.
    pub(crate) rival: Option<Seat>,
}

/// A node that has lost its coordinator.
pub(crate) struct Adrift {
    pub(crate) run: Run,
    pub(crate) welcome: Welcome,
    pub(crate) seat: Seat,
    /// `None` if it has had no part in an attempt, or was the coordinator itself.
    pub(crate) member: Option<(Assignment, std::net::IpAddr)>,
    pub(crate) term: u32,
    pub(crate) failure: Failure,
}

pub(crate) enum Found {
    Meeting(Box<Meeting>),
    Ended(Outcome),
}

/// Names the place where launchers are told to meet, without giving its secret away.
pub(crate) fn meeting_name(rendezvous: &Rendezvous) -> String {
    blake3::hash(format!("{}:{}:{}", rendezvous.host, rendezvous.port, rendezvous.secret).as_bytes()).to_hex()
        [..16]
        .into()
}

pub(super) async fn reach(spec: &NodeSpec, seat: &Seat, run: Option<&Run>) -> Option<Greeted> {
    let greeted = greet(spec, seat, network::resolve(&seat.host, seat.port).await).await.ok()?;
    run.is_none_or(|run| run.id == greeted.welcome.run).then_some(greeted)
}

pub(super) async fn outcome(run: &Run) -> Option<Outcome> {
    let run = run.clone();
    off_loop(move || run.view().ok()?.jobs.pop()?.takes.pop().filter(|take| take.is_recorded)?.outcome).await
}

impl Contest {
    /// Ends when another coordinator has won, or should.
    pub(super) async fn lost(&self, spec: &NodeSpec) {
        loop {
            let (run, term) = (self.run.clone(), self.term);
            let later = off_loop(move || run.later_term(term)).await;
            let is_rival_there = async || match &self.rival {
                Some(rival) => {
                    reach(spec, rival, Some(&self.run)).await.is_some() || outcome(&self.run).await.is_some()
                }
                None => false,
            };
            if later.is_ok_and(|later| later.is_some_and(|seat| seat != self.seat)) || is_rival_there().await
            {
                return;
            }
            sleep(self.run.store.poll_interval()).await;
        }
    }

    pub(super) async fn claim(&mut self) -> io::Result<bool> {
        let Self { run, seat, term, .. } = self.clone();
        let is_ours = off_loop(move || run.claim_term(term + 1, &seat)).await?;
        if is_ours {
            (self.term, self.rival) = (term + 1, None);
        }
        Ok(is_ours)
    }
}

impl Adrift {
    pub(crate) async fn seek(mut self, spec: &NodeSpec, notices: &Notices) -> Result<Found, Error> {
        let (began, mut heir) = (Instant::now(), None);
        while began.elapsed() < spec.job.policy.join_timeout {
            let (run, term) = (self.run.clone(), self.term);
            let later = off_loop(move || run.later_term(term)).await.unwrap_or_default();
            if let Some(outcome) = outcome(&self.run).await {
                return Ok(Found::Ended(outcome));
            }
            for seat in later.iter().chain(&heir).chain(later.is_none().then_some(&self.seat)) {
                // A lost machine answers nothing, and an heir keeps trying it anyway.
                let patience =
                    if self.member.is_some() { Duration::from_secs(1) } else { super::CONNECT_PATIENCE };
                if let Ok(Some(greeted)) =
                    tokio::time::timeout(patience, reach(spec, seat, Some(&self.run))).await
                {
                    return Ok(Found::Meeting(Box::new(greeted.join(spec).await)));
                }
            }
            match self.member.take().filter(|_| later.is_none()) {
                Some((assignment, ip)) => match self.stand(spec, &assignment, ip, notices).await? {
                    Ok(meeting) => return Ok(Found::Meeting(Box::new(meeting))),
                    Err(other) => heir = other,
                },
                None => sleep(self.run.store.poll_interval()).await,
            }
        }
        Ok(Found::Ended(Outcome::Failed { attempt: None, failure: self.failure }))
    }

    /// Becomes the heir, or learns who has.
    async fn stand(
        &self,
        spec: &NodeSpec,
        last: &Assignment,
        ip: std::net::IpAddr,
        notices: &Notices,
    ) -> Result<Result<Meeting, Option<Seat>>, Error> {
        let Some(policy) = spec.job.policy.after_loss(last.attempt, predecessor(last, &self.failure)) else {
            return Ok(Err(None));
        };
        let mut spec = spec.clone();
        let name = meeting_name(&spec.rendezvous);
        (spec.job.policy, spec.rendezvous) =
            (policy, Rendezvous { host: ip.to_string(), port: 0, ..spec.rendezvous });
        let doors = network::listen(&spec.rendezvous).await?;
        let seat = Seat { host: ip.to_string(), port: doors.1 };
        let (run, term, ours) = (self.run.clone(), self.term, seat.clone());
        let chosen = off_loop(move || {
            let chosen = run.choose_heir(term, &ours)?;
            (chosen == ours).then(|| run.store.set_successor(&name, Some(&ours))).transpose().map(|_| chosen)
        });
        match chosen.await {
            Ok(chosen) if chosen == seat => {
                let contest = Contest { run: self.run.clone(), seat, term, rival: Some(self.seat.clone()) };
                Ok(Ok(coordinate(&spec, doors, self.welcome.clone(), None, Some(contest), notices.clone())
                    .await?))
            }
            chosen => Ok(Err(chosen.ok())),
        }
    }
}

pub(crate) fn predecessor(last: &Assignment, failure: &Failure) -> Predecessor {
    Predecessor {
        term: last.term,
        retries_used: last.retries_used,
        nodes: last.nodes,
        failure: failure.clone(),
    }
}
