//! `oarlock ui`.

use std::io::{self, Write};

use crate::lookup::Where;
use crate::{Error, printable};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Listen on this port of the loopback address; 0 takes any [default: the first free one from 7420]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    #[command(flatten)]
    place: Where,
}

pub(crate) fn run(args: &Args) -> Result<(), Error> {
    let store = args.place.store()?;
    let place = printable(&store.location.place.to_string());
    let server = oarlock_ui::Server::bind(store, args.port)?;
    writeln!(io::stdout(), "{}", server.link())?;
    writeln!(io::stderr(), "oarlock: that link shows {place} to whoever has it, until Ctrl-C")?;
    if std::env::var_os("SSH_CONNECTION").is_some() {
        let (port, host) = (server.port, oarlock_os::hostname());
        writeln!(
            io::stderr(),
            "oarlock: on your own machine, first run: ssh -N -L {port}:127.0.0.1:{port} {host}"
        )?;
    }
    Ok(server.serve()?)
}
