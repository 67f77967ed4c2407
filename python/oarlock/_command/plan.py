"""What `oarlock run --dry-run` prints."""

import json
import sys
from typing import Any, TextIO


def _text(jobs: list[dict[str, Any]], is_whole: bool, as_json: bool) -> str:
    """`is_whole` is false where the workflow stopped for a result that is not stored."""
    if as_json:
        return json.dumps(
            {"run": None, "status": "pending", "result": None, "jobs": jobs, "complete": is_whole}, indent=2
        )
    lines = []
    for job in jobs:
        verb = {True: "is cached", False: f"would run on {job['size']}", None: "may have to run"}[
            job["cached"]
        ]
        lines += [f"{job['task']} {verb}", *(f"  {reason}" for reason in job["miss"])]
    ending = "" if is_whole else "Any further calls depend on these results."
    return "\n".join(filter(None, [*lines, ending])) or "No task would run."


def show(jobs: list[dict[str, Any]], is_whole: bool, as_json: bool, out: TextIO) -> None:
    """Where there are batch scripts or manifests, standard output holds the first alone, so that it can be saved."""
    scripts = [job["script"] for job in jobs if job.get("script") and not as_json]
    print(_text(jobs, is_whole, as_json), file=sys.stderr if scripts else out)
    if len(scripts) > 1:
        print(f"This is the first of {len(scripts)}; --json has them all.", file=sys.stderr)
    out.writelines(scripts[:1])
