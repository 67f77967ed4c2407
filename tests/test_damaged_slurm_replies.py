"""Slurm's variables and answers differ between versions and sites. Stand-ins for its commands give wrong ones."""

import pytest
from fuzzing import assert_clean, chances, forker, garbled, mistyped

REPLIES = {
    "sbatch": b"a wrapper's banner\n12;hpc\n",
    "squeue": b"11_3|RUNNING|None\n12|PENDING|Resources\n",
    "sacct": b"12|CANCELLED by 1000\n",
    "scontrol": b"ClusterName = hpc\n  Nodes=n[1-2] CPU_IDs=0-3 GRES=gpu:a100:2(IDX:0-1),gpu:1\n",
    "scancel": b"",
}
ALLOCATION = {"SLURM_JOB_ID": "12", "SLURM_JOB_CPUS_PER_NODE": "4(x2),8"}
STEP = ALLOCATION | {
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "1",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NODELIST": "r[1-2]n[01-04,07],big",
    "SLURM_CPUS_PER_TASK": "4",
}


def reply(project, command, data):
    (project.base / f"bin/{command}.reply").write_bytes(data)


@pytest.fixture
def cases(project):
    project.write("train.py", "")
    for command, data in REPLIES.items():
        project.write(f"../bin/{command}", '#!/bin/sh\nexec cat "$0.reply"').chmod(0o755)
        reply(project, command, data)
    project.env["PATH"] = f"{project.base}/bin:{project.env['PATH']}"
    with forker(project) as cases:
        yield cases


def test_variables(project, cases):
    def read(variables):
        return variables, cases.oarlock(
            "launch", "--dry-run", "--nproc-per-node=auto", "train.py", **variables
        )

    endings = [read(ALLOCATION), read(STEP)]
    endings.append(read(STEP | {"SLURM_STEP_NUM_NODES": "0"}))
    assert [ended.status for _, ended in endings] == [0, 0, 2]
    for chance in chances(30):
        name = chance.choice(list(whole := chance.choice([ALLOCATION, STEP])))
        reply(project, "scontrol", garbled(REPLIES["scontrol"], chance))
        endings.append(read(whole | {name: mistyped(whole[name], chance)}))
    assert_clean(endings)


def test_answers(project, cases):
    submit = "launch", "--on=slurm", "--detach", "train.py"
    endings = []
    for chance in chances(8):
        reply(project, "sbatch", REPLIES["sbatch"])
        assert cases.oarlock(*submit).status == 0
        for command in "sbatch", "squeue", "sacct":
            reply(project, command, data := garbled(REPLIES[command], chance))
            endings.append((data, cases.oarlock(*(submit if command == "sbatch" else ("show", "last")))))
    assert_clean(endings)
