"""Whatever befalls a file of the store, each reader ends soon, in little memory, with an answer or an error."""

import random
import resource

FLOW = """
    @ol.task(cache=True, retries=1)
    def make(size: int) -> dict:
        print("line\\n" * 50)
        ol.log(loss=1, other=2)
        assert ol.context().attempt
        (path := ol.context().workdir / "file").write_text("text")
        return {"file": ol.File(path), "long": list(range(size))}
"""
ROUNDS = 3
READERS = "ls", "show last", "logs last", "metrics last", "gc --dry-run"


def damaged(data, chance):
    at = chance.randrange(len(data) + 1)
    return chance.choice(
        [
            data[:at],
            data[at:],
            data[:at] + chance.randbytes(4) + data[at + 4 :],
            data[:at] + b"\xff" * 8 + data[at + 8 :],
            data[:at] + b"9" * 12 + data[at:],
            data[:at] + bytes(len(data) - at),
        ]
    )


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))


def test_no_damage_to_a_run_crashes_its_readers(project):
    project.flow(FLOW)
    project.result("make", "--size=2000")
    keys = sorted(key for prefix in ("runs", "blobs", "cache") for key in project.store.sizes(prefix))
    assert {"journals", "logs", "metrics"} <= {key.split("/")[-2] for key in keys}
    statuses = set()
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        for key in keys:
            whole = project.store.read(key)
            project.store.write(key, broken := damaged(whole, chance))
            for command in READERS:
                reader = project.start("oarlock", *command.split(), preexec_fn=limit_memory)
                statuses.add(status := reader.process.wait(60))
                assert status == 0 or (status == 2 and reader.err.startswith("error: ")), (
                    key,
                    broken,
                    reader.err,
                )
            project.store.write(key, whole)
    assert statuses == {0, 2}
