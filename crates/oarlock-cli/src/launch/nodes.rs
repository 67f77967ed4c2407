//! The job's nodes: how many, how patient they are, and where they meet.

use std::net::IpAddr;

use oarlock_driver::Nodes;
use oarlock_os::variable;
use oarlock_types::{Policy, Rendezvous, duration, variables};

use super::{Args, refuse, values};
use crate::Error;

const STATIC_PORT: u16 = 29500;
const C10D_PORT: u16 = 29400;

/// The policy, this node's place, and the `TORCHELASTIC_RUN_ID` that the user chose.
pub(super) fn nodes(args: &Args) -> Result<(Policy, Nodes, Option<String>), Error> {
    let conf = args.rdzv_conf.clone().unwrap_or_default();
    let endpoint = args.rdzv_endpoint.as_deref().filter(|endpoint| !endpoint.trim().is_empty());
    let is_static = match args.rdzv_backend.as_str() {
        _ if args.standalone => false,
        "static" => true,
        "c10d" => false,
        other => return refuse(format!("--rdzv-backend {other} is not supported; use c10d or static")),
    };
    let (min_nodes, max_nodes) = match args.nnodes.unwrap_or((1, 1)) {
        (1, _) if args.standalone => (1, 1),
        (min, _) if args.standalone => {
            return refuse(format!("--standalone is one node, but --nnodes asks for {min}"));
        }
        (_, max) if is_static => (max, max),
        range => range,
    };
    let defaults = Policy::of_size(max_nodes);
    let torchruns_grace =
        variable("TORCH_ELASTIC_SHUTDOWN_TIMEOUT").map(|text| duration::parse(&text)).transpose();
    let torchruns_grace =
        torchruns_grace.or_else(|error| refuse(format!("TORCH_ELASTIC_SHUTDOWN_TIMEOUT: {error}")))?;
    let policy = Policy {
        min_nodes,
        retries: args.max_restarts,
        stall_timeout: args.stall_timeout,
        silence: conf.silence(),
        is_contested: max_nodes > 1 && (min_nodes < max_nodes || args.max_restarts > 0),
        grace: args.shutdown_timeout.or(torchruns_grace).unwrap_or(defaults.grace),
        join_timeout: conf.join_timeout.unwrap_or(defaults.join_timeout),
        last_call: conf.last_call.unwrap_or(defaults.last_call),
        ..defaults
    };

    let alone = max_nodes == 1;
    if args.standalone || (is_static && alone && endpoint.is_none() && args.master_port.is_none()) {
        let rendezvous = Rendezvous::private(oarlock_os::new_secret()?);
        return Ok((policy, Nodes::One { rendezvous, node_rank: None }, None));
    }
    if is_static && args.node_rank >= max_nodes {
        return refuse(format!(
            "--node-rank {} is outside --nnodes {max_nodes}; nodes count from 0",
            args.node_rank
        ));
    }
    let parsed = |flag, text| values::endpoint(text).or_else(|error| refuse(format!("{flag}: {error}")));
    let (host, port) = match endpoint {
        None if is_static => {
            (parsed("--master-addr", &args.master_addr)?.0, args.master_port.unwrap_or(STATIC_PORT))
        }
        _ => match parsed("--rdzv-endpoint", endpoint.unwrap_or("localhost"))? {
            (host, Some(port)) => (host, port),
            (_, None) if is_static => return refuse("--rdzv-endpoint needs a port with the static backend"),
            (host, None) => (host, if alone { 0 } else { C10D_PORT }),
        },
    };
    if port == 0 && !alone {
        return refuse("port 0 picks a free port, which the other nodes cannot know; name one");
    }
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let rendezvous = Rendezvous {
        host,
        port,
        spare_ports: 0,
        coordinates: if is_static {
            Some(args.node_rank == 0)
        } else {
            alone.then_some(true).or(conf.is_host)
        },
        public: !alone && !is_loopback,
        secret: format!("{}\0{}", args.rdzv_id, variable(variables::SECRET).unwrap_or_default()),
    };
    Ok((
        policy,
        Nodes::One { rendezvous, node_rank: is_static.then_some(args.node_rank) },
        Some(args.rdzv_id.clone()),
    ))
}
