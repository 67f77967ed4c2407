"""The cluster of tests/beds/slurm, as the tests see it."""

import json
import subprocess

from harness import until

# It leaves a trace of each attempt, as a trainer with its own checkpoints would.
COUNTER = """
    import oarlock as ol, os, probe, signal, socket, sys
    if "deaf" not in sys.argv:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    place = ol.context()
    file = place.statedir / "count"
    probe.note("up", host=socket.gethostname(), number=place.attempt, job=os.environ["SLURM_JOB_ID"])
    if "saves" in sys.argv and place.rank == 0:
        file.write_text(str(place.attempt))
    print("attempt", place.attempt, "of rank", place.rank)
    probe.wait_for("go")
"""


def ask(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.strip()


def queue(fields="%i"):
    return ask("squeue", "--noheader", "--array", f"--format={fields}").splitlines()


def profile(project, **settings):
    """Writes the profile `hpc`, and has all commands use it."""
    lines = [f"{name} = {json.dumps(value)}" for name, value in settings.items()]
    project.write("oarlock.toml", "\n".join(["[profiles.hpc]", 'backend = "slurm"', *lines]))
    project.env["OARLOCK_ON"] = "hpc"


def stand_in(project, name, body):
    """Comes before Slurm's own command, which is `$REAL`."""
    project.write(f"../bin/{name}", f"#!/bin/bash\nREAL=/usr/bin/{name}\n{body}\n").chmod(0o755)
    project.env["PATH"] = f"{project.base}/bin:{project.env['PATH']}"


def start_counter(project, *flags, words=("saves",)):
    """Returns once both nodes' ranks are up, with the Slurm job's id."""
    project.write("count.py", COUNTER)
    run = project.start("oarlock", "launch", "--nnodes=2", *flags, "count.py", *words)
    return run, project.notes("up", 2)[0]["job"]


def kinds(project):
    return [each["failure"] and each["failure"]["kind"] for each in project.attempts()]


def drain():
    until(lambda: not queue(), lambda: f"the queue to empty: {queue('%i %j %T %r')}", 30)
