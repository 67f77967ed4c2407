//! The small languages inside torchrun's flags.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::time::Duration;

use oarlock_types::{MAX_LOCAL_RANKS, MAX_NODES, Signal, StreamChoice, duration};

#[derive(Clone, Copy)]
pub(super) enum Procs {
    Count(u32),
    Cpu,
    Gpu,
    Auto,
}

pub(super) fn procs(text: &str) -> Result<Procs, String> {
    match (text, text.trim().parse()) {
        ("cpu", _) => Ok(Procs::Cpu),
        ("gpu", _) => Ok(Procs::Gpu),
        ("auto", _) => Ok(Procs::Auto),
        (_, Ok(count @ 1..=MAX_LOCAL_RANKS)) => Ok(Procs::Count(count)),
        _ => Err(format!("give a number from 1 to {MAX_LOCAL_RANKS}, `gpu`, `cpu` or `auto`")),
    }
}

pub(super) fn node_range(text: &str) -> Result<(u32, u32), String> {
    let (min, max) = text.split_once(':').unwrap_or((text, text));
    match (min.trim().parse(), max.trim().parse()) {
        (Ok(min @ 1..), Ok(max @ ..=MAX_NODES)) if min <= max => Ok((min, max)),
        _ => Err(format!("give a number from 1 to {MAX_NODES}, or MIN:MAX with the smaller first")),
    }
}

pub(super) fn signal(text: &str) -> Result<Signal, String> {
    let signal: Signal = text.parse()?;
    if signal.can_be_handled() { Ok(signal) } else { Err(format!("{signal} cannot be handled")) }
}

pub(super) fn ranks(text: &str) -> Result<BTreeSet<u32>, String> {
    let ranks = text.split(',').filter(|_| !text.is_empty()).map(|rank| rank.trim().parse());
    ranks.collect::<Result<_, _>>().map_err(|_| "give local ranks, such as 0,1".into())
}

pub(super) fn streams(text: &str) -> Result<StreamChoice, String> {
    let mask = |text: &str| text.parse().ok().filter(|mask| *mask <= 3);
    let by_local_rank = || {
        let pair = |pair: &str| {
            pair.split_once(':').and_then(|(rank, streams)| rank.parse().ok().zip(mask(streams)))
        };
        Some(StreamChoice { all: 0, by_local_rank: text.split(',').map(pair).collect::<Option<_>>()? })
    };
    let choice = mask(text).map(|all| StreamChoice { all, ..StreamChoice::default() });
    choice.or_else(by_local_rank).ok_or("give 0 to 3, or LOCAL_RANK:STREAMS pairs such as 0:1,1:3".into())
}

/// Two commas stand for one inside a word.
pub(super) fn words(text: &str) -> Vec<String> {
    text.replace(",,", "\0")
        .split(',')
        .filter(|word| !word.is_empty())
        .map(|word| word.replace('\0', ","))
        .collect()
}

#[derive(Clone, Default)]
pub(super) struct RendezvousConf {
    pub(super) join_timeout: Option<Duration>,
    pub(super) last_call: Option<Duration>,
    pub(super) is_host: Option<bool>,
    keep_alive_interval: Option<Duration>,
    keep_alive_max_attempt: Option<u32>,
}

impl RendezvousConf {
    /// With torchrun's defaults.
    pub(super) fn silence(&self) -> Duration {
        self.keep_alive_interval
            .unwrap_or(Duration::from_secs(5))
            .saturating_mul(self.keep_alive_max_attempt.unwrap_or(3))
    }
}

pub(super) fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration::parse(text)?).filter(|time| !time.is_zero()).ok_or("it must be longer than 0".into())
}

/// Keys that tune torchrun's own rendezvous mean nothing here, and are passed over.
pub(super) fn rendezvous_conf(text: &str) -> Result<RendezvousConf, String> {
    let mut conf = RendezvousConf::default();
    for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
        let (key, value) = pair.split_once('=').ok_or(format!("{pair:?} is not KEY=VALUE"))?;
        match (key.trim(), value.trim().to_lowercase().as_str()) {
            ("timeout" | "join_timeout", value) => conf.join_timeout = Some(duration::parse(value)?),
            ("last_call_timeout", value) => conf.last_call = Some(duration::parse(value)?),
            ("keep_alive_interval", value) => conf.keep_alive_interval = Some(positive_duration(value)?),
            ("keep_alive_max_attempt", value) => {
                let count = value.parse().ok().filter(|count| (1..=1000).contains(count));
                conf.keep_alive_max_attempt = Some(count.ok_or("keep_alive_max_attempt is from 1 to 1000")?);
            }
            ("is_host", "1" | "true" | "t" | "yes" | "y") => conf.is_host = Some(true),
            ("is_host", "0" | "false" | "f" | "no" | "n") => conf.is_host = Some(false),
            ("is_host", _) => return Err("is_host is true or false".into()),
            ("store_type", "file") => {
                return Err("store_type=file is not supported, since nodes meet over TCP".into());
            }
            _ => {}
        }
    }
    Ok(conf)
}

/// `host`, `host:port` or `[v6]:port`.
pub(super) fn endpoint(text: &str) -> Result<(String, Option<u16>), String> {
    let text = text.trim();
    let is_bare = text.ends_with(']') || text.parse::<Ipv6Addr>().is_ok();
    let (host, port) = match text.rsplit_once(':').filter(|_| !is_bare) {
        Some((host, port)) => {
            (host, Some(port.parse().map_err(|_| format!("{port:?} in {text:?} is not a port"))?))
        }
        None => (text, None),
    };
    let host = host.trim_start_matches('[').trim_end_matches(']');
    if host.is_empty() || !host.chars().all(|c| c.is_alphanumeric() || "._-:".contains(c)) {
        return Err(format!("{text:?} does not begin with a host's name or address"));
    }
    Ok((host.into(), port))
}
