//! Carries out the coordinator's orders and the driver's requests, until the node parts from the coordinator.

use std::rc::Rc;
use std::time::Duration;

use oarlock_os::{Receiver, off_loop};
use oarlock_store::Run;
use oarlock_types::{Assignment, Event, Notice, Order, Outcome, Report, Signal};
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::attempt::Attempt;
use crate::meeting::{self, Pulse};
use crate::node::Entry;
use crate::rank::Node;
use crate::requests::Request;
use crate::{Agent, desk};

/// Of the nodes that could replace the coordinator, this many show readers that the job lives.
const MOST_WATCHERS: u32 = 4;

pub(crate) enum Parting {
    Ended(Outcome),
    /// With the last attempt that it had a part in.
    Adrift(Option<Assignment>),
}

impl Agent {
    /// Returns once this node's ranks are gone.
    pub(crate) async fn follow(
        &mut self,
        node: &Rc<Node>,
        orders: &mut Receiver<Order>,
        desk: &UnixListener,
        is_host: bool,
        entry: &mut Entry,
    ) -> Result<Parting, meeting::Error> {
        let (spec, grace) = (&node.spec, node.spec.job.policy.grace);
        let (mut attempt, mut last, mut leaving) = (Attempt::none(), None::<Assignment>, None);
        let (mut chores, mut pulse) = (JoinSet::new(), Pulse::new(&spec.job.policy, !is_host));
        let (stacks, answers) = watch::channel(String::new());
        if let Some(run) = entry.run.clone().filter(|_| is_host) {
            chores.spawn_local(answer_for_stacks(node.clone(), run, entry.id.clone(), answers));
        }
        let parting = loop {
            tokio::select! {
                order = pulse.next(orders, || node.reports.send(&Report::Heartbeat)) => match order {
                    Some(Order::Start(assignment)) => {
                        self.watch_over(entry, &assignment, last.is_none() && spec.job.policy.is_contested).await;
                        (attempt, last) = (Attempt::start(node.clone(), assignment.clone()), Some(assignment));
                    }
                    Some(Order::Stop { signal, spare }) => {
                        node.keeper.stop();
                        attempt.stop(signal, spare, grace);
                    }
                    Some(Order::Term(term)) => {
                        if !entry.is_ours {
                            self.take_script_over(entry, term).await;
                            entry.run.iter().for_each(|run| self.requests.watch_for_cancellation(run.clone(), 0, entry.id.clone()));
                        }
                    }
                    Some(Order::Record(Event::Ended { outcome })) => break Ok(Parting::Ended(outcome)),
                    Some(Order::Record(event)) => {
                        self.note_training(entry, &attempt);
                        self.record(entry, event);
                    }
                    Some(Order::Refuse(reason)) => break Err(meeting::Error::Refused(reason)),
                    Some(Order::WindUp) => node.keeper.wind_up(),
                    Some(Order::Keep(order)) => node.keeper.obey(order),
                    Some(Order::Inspect) => {
                        let node = node.clone();
                        chores.spawn_local(async move { node.reports.send(&Report::Saw(node.watch.inspect().await)) });
                    }
                    Some(Order::Say(message)) => self.notices.warn(message),
                    Some(Order::Unfinished(message)) => {
                        entry.is_unfinished = true;
                        self.notices.warn(message);
                    }
                    Some(Order::Stacks(text)) => _ = stacks.send_replace(text),
                    Some(Order::Heartbeat) => {}
                    Some(Order::Release) if is_host => {
                        entry.is_ours = false;
                        self.notices.send(Notice::Yielded);
                        break Ok(Parting::Ended(Outcome::CANCELLED));
                    }
                    Some(Order::Release) | None => break Ok(match leaving {
                        Some(signal) => Parting::Ended(Outcome::Cancelled { signal }),
                        None => Parting::Adrift(last),
                    }),
                },
                Ok((stream, _)) = desk.accept() => drop(chores.spawn_local(desk::serve(node.clone(), stream))),
                Some(_) = chores.join_next() => {},
                request = self.next_request(spec, entry, last.is_some()) => match request {
                    // Ranks that cannot save may yet finish before the time limit.
                    Request::Warn if spec.job.policy.stint.is_some() && !node.keeper.is_in_use() && !node.watch.heeds(Signal::TERM) => {}
                    Request::Warn => node.reports.send(&Report::Warned { signal: Signal::USR1, leaves: false }),
                    request @ (Request::Evicted | Request::Evicting) => {
                        node.is_evicted.update(|was| was || matches!(request, Request::Evicted));
                        node.reports.send(&Report::Warned { signal: Signal::TERM, leaves: false });
                    }
                    Request::Stop(signal, patience) => {
                        // Ranks that can save are stopped by the coordinator, once they have.
                        let saves = node.keeper.is_in_use() && !patience.is_zero();
                        // A machine that is reclaimed takes no elastic job with it, even if it is the coordinator's.
                        let is_reclaimed = signal == Signal::TERM && patience == grace && !self.requests.is_cancelled;
                        let hands_over = is_reclaimed && spec.job.policy.is_contested && spec.job.policy.is_elastic() && entry.is_shared;
                        let stays = if is_host { hands_over } else { saves };
                        leaving = Some(signal);
                        node.reports.send(&if stays { Report::Warned { signal, leaves: true } } else { Report::Leaving(signal) });
                        if !(saves || stays) || patience < grace {
                            attempt.stop(signal, None, patience);
                        }
                        if !saves && !is_host {
                            break Ok(Parting::Ended(Outcome::Cancelled { signal }));
                        }
                    }
                    Request::CarryOn => {}
                }
            }
        };
        node.keeper.stop();
        attempt.stop(Signal::TERM, None, grace);
        let mut parting = parting;
        loop {
            tokio::select! {
                () = attempt.ended() => break,
                request = self.next_request(spec, entry, true) => if let Request::Stop(signal, grace) = request {
                    attempt.stop(signal, None, grace);
                    if let Ok(adrift @ Parting::Adrift(_)) = &mut parting {
                        *adrift = Parting::Ended(Outcome::Cancelled { signal });
                    }
                },
            }
        }
        self.note_training(entry, &attempt);
        parting
    }

    async fn watch_over(&mut self, entry: &Entry, assignment: &Assignment, is_due: bool) {
        let is_due = is_due && entry.is_shared && (1..=MOST_WATCHERS).contains(&assignment.node_rank);
        if let Some(run) = entry.run.as_ref().filter(|_| is_due) {
            self.records.open_for(run, 0).await;
            self.records.record(Some(&entry.id), Event::Watching);
        }
    }

    /// Any node that has a journal says what it saw, since the coordinator's may be lost.
    fn note_training(&self, entry: &Entry, attempt: &Attempt) {
        if let Some(event) = attempt.take_training() {
            self.records.record_in(entry.run.as_ref(), &entry.id, event);
        }
    }
}

/// `oarlock stacks` may run on any machine, so it asks through the store.
async fn answer_for_stacks(node: Rc<Node>, run: Run, job: String, mut answers: watch::Receiver<String>) {
    let mut answered = None;
    loop {
        tokio::time::sleep(2 * run.store.poll_interval()).await;
        let (theirs, id) = (run.clone(), job.clone());
        let question = off_loop(move || theirs.stacks_question(&id)).await.ok().flatten();
        let Some(question) = question.filter(|question| Some(question) != answered.as_ref()) else {
            continue;
        };
        answers.mark_unchanged();
        node.reports.send(&Report::StacksWanted);
        // Between attempts there is no answer, and the question is put again.
        if tokio::time::timeout(Duration::from_secs(6), answers.changed()).await.is_ok() {
            let (run, job, stacks) = (run.clone(), job.clone(), answers.borrow().clone());
            answered = Some(question.clone());
            off_loop(move || run.answer_with_stacks(&job, &question, &stacks)).await.ok();
        }
    }
}
