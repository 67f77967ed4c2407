//! Debian's packages, whose scripts have to run inside the image. So a container builder does this part.

use std::io;
use std::process::Command;

use crate::registry::{Remote, is_loopback};

const BUILDERS: [&str; 3] = ["buildah", "podman", "docker"];

/// Pushes `base` with `packages` as `target`.
pub(crate) fn build(base: &Remote, packages: &[String], target: &Remote) -> io::Result<()> {
    let missing = || io::Error::other("`apt` packages need buildah, podman or docker, and none is on PATH");
    let builder = BUILDERS.into_iter().find(|name| which::which(name).is_ok()).ok_or_else(missing)?;
    // The packages' names are arguments, and never a part of the script.
    let script = "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends -- \"$@\" \
        && rm -rf /var/lib/apt/lists/*";
    let words: Vec<_> =
        ["/bin/sh", "-c", script, "sh"].into_iter().chain(packages.iter().map(String::as_str)).collect();
    let context = tempfile::tempdir()?;
    let from = format!(
        "{}/{}@{}",
        base.name.registry(),
        base.name.repository(),
        base.name.digest().unwrap_or_default()
    );
    fs_err::write(
        context.path().join("Dockerfile"),
        format!("FROM {from}\nUSER root\nRUN {}\n", serde_json::json!(words)),
    )?;
    let plain =
        |remote: &Remote| (builder != "docker" && is_loopback(&remote.name)).then_some("--tls-verify=false");
    let name = target.name.whole();
    crate::run(
        Command::new(builder).arg("build").args(plain(base)).args(["--tag", &name]).arg(context.path()),
    )?;
    crate::run(Command::new(builder).arg("push").args(plain(target)).arg(&name))
}
