"""TensorFlow's and JAX's gangs, with the real libraries."""

import json
import os
import signal

import pytest

frameworks = pytest.mark.frameworks


def test_roles_get_their_own_config_and_resources(project):
    project.flow("""
        gang = ol.TensorFlow(chief=1, workers=2, ps=1, evaluator=1, resources={"ps": ol.Resources(cpu=2)})

        @ol.task(gang=gang, resources=ol.Resources(cpu="100m"))
        def main() -> str:
            place = ol.context()
            probe.note("up", own=place.rank, role=place.role, config=os.environ["TF_CONFIG"], threads=os.environ["TF_NUM_INTRAOP_THREADS"])
            probe.wait_for_notes("up", 5)
            if place.role == "ps":
                probe.wait_for("never")
            if place.role == "evaluator":
                server = next(note for note in map(__import__("json").loads, open(os.environ["NOTES"])) if note["role"] == "ps")
                while os.path.exists(f"/proc/{server['pid']}"):
                    pass
                probe.note("evaluated")
            return place.role
    """)
    assert project.result("main")["result"] == "chief"
    ranks = sorted(project.notes("up"), key=lambda note: note["own"])
    configs = [json.loads(note["config"]) for note in ranks]
    tasks = [("chief", 0), ("worker", 0), ("worker", 1), ("ps", 0), ("evaluator", 0)]
    assert [(each["task"]["type"], each["task"]["index"]) for each in configs] == tasks
    assert [(note["role"], note["threads"]) for note in ranks] == [
        (role, "2" if role == "ps" else "1") for role, _ in tasks
    ]
    [cluster] = {json.dumps(each["cluster"]) for each in configs}
    assert {role: len(addresses) for role, addresses in json.loads(cluster).items()} == {
        "chief": 1,
        "worker": 2,
        "ps": 1,
    }
    assert len({address for addresses in json.loads(cluster).values() for address in addresses}) == 4
    assert project.notes("evaluated")


def test_a_server_that_dies_fails_the_attempt_and_a_slow_evaluator_does_not(project):
    project.flow("""
        @ol.task(gang=ol.TensorFlow(ps=1, evaluator=1, evaluator_timeout=0.2), retries=1, cache=True)
        def main():
            place = ol.context()
            assert place.attempt or place.role != "ps"
            if not place.attempt or place.role != "worker":
                probe.wait_for("never")
    """)
    assert "the evaluator is stopped" in project.oarlock("run", "flow.py", "main").err
    assert [each["failure"] and each["failure"]["rank"] for each in project.attempts()] == [1, None]
    assert not project.result("main")["jobs"][0]["cached"]


@pytest.mark.parametrize(
    ("gang", "message"),
    [
        ("TensorFlow(workers=0)", "needs a chief or a worker"),
        ("TensorFlow(resources={'server': ol.Resources()})", "chief, worker, ps, evaluator"),
        ("TensorFlow(workers=10**9)", "ranks on one machine"),
        ("Jax(nodes=0)", "nodes must be from 1"),
    ],
)
def test_bad_gangs(project, gang, message):
    project.flow(f"ol.task(print, gang=ol.{gang})()")
    assert message in project.run("python", "flow.py", status=1).err


# Each replica sees half of the line y = 3x, and none could find both weights alone.
CUSTOM = """
    import tensorflow as tf
    from oarlock.tensorflow import serve

    def train(strategy, run):
        with strategy.scope():
            weights = tf.Variable([0.0, 0.0], aggregation=tf.VariableAggregation.SUM)

        @tf.function
        def step():
            def replica():
                own = tf.one_hot(tf.distribute.get_replica_context().replica_id_in_sync_group, 2)
                weights.assign_add(0.5 * own * (3 - weights))
            strategy.run(replica)

        for number in range(30):
            if (number, ol.context().attempt, ol.context().rank) == (5, 0, 1):
                exec(os.environ.get("FAULT", ""))
            run(step)
        return weights

    @ol.task(gang=ol.TensorFlow())
    def mirrored() -> list[float]:
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        return train(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), lambda step: step()).numpy().tolist()

    @ol.task(gang=ol.TensorFlow(chief=1, workers=1), retries=1, stall_timeout=os.environ.get("STALL"))
    def multi_worker() -> list[float]:
        return train(tf.distribute.MultiWorkerMirroredStrategy(), lambda step: step()).numpy().tolist()

    @ol.task(gang=ol.TensorFlow(chief=1, workers=1, ps=1), retries=1)
    def parameter_server() -> list[float]:
        probe.note("up", role=ol.context().role)
        serve()
        strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        weights = train(strategy, coordinator.schedule)
        coordinator.join()
        assert "/job:ps" in weights.device
        probe.note("trained")
        while not ol.context().attempt:
            weights.numpy()
        return weights.numpy().tolist()
"""


@frameworks
def test_mirrored_strategy(project):
    project.flow(CUSTOM)
    assert project.result("mirrored")["result"] == pytest.approx([3, 3])


@frameworks
@pytest.mark.parametrize(
    ("env", "kind"),
    [
        ({"FAULT": "os.kill(os.getpid(), 9)"}, "signal"),
        ({"FAULT": "1 / 0"}, "exception"),
        ({"FAULT": "__import__('time').sleep(999)", "STALL": "5"}, "hang"),
    ],
    ids=["killed", "raises", "hangs"],
)
@pytest.mark.usually("killed")
def test_multi_worker_strategy_is_blamed_and_restarted_warm(project, env, kind):
    project.flow(CUSTOM)
    run = project.result("multi_worker", env=env)
    assert run["result"] == pytest.approx([3, 3])
    first, second = run["jobs"][0]["attempts"]
    assert (first["failure"]["kind"], first["failure"]["rank"]) == (kind, 1)
    assert all("tensorflow" in each["preloaded"] for each in second["starts"])


@frameworks
def test_parameter_server_strategy_outlives_a_killed_server(project):
    project.flow(CUSTOM)
    run = project.start("oarlock", "run", "--json", "flow.py", "parameter_server")
    project.notes("trained", 1)
    os.kill(project.notes("up", role="ps")[0]["pid"], signal.SIGKILL)
    assert json.loads(run.finish().out)["result"][0] == pytest.approx(3)
    assert [each["failure"] and each["failure"]["rank"] for each in project.attempts()] == [2, None]


FIT = """
    import numpy as np, tensorflow as tf
    keras = tf.keras

    def fit(is_distributed: bool):
        place = ol.context()
        strategy = tf.distribute.MultiWorkerMirroredStrategy() if is_distributed else tf.distribute.get_strategy()
        with strategy.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization(), keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile(keras.optimizers.SGD(), "mse")

        def crash(epoch, _):
            probe.note("epoch", epoch=epoch, own=place.rank)
            assert (epoch, place.attempt, place.rank) != (2, 0, place.world_size - 1)

        x = np.linspace(-1, 1, 64, dtype="float32")[:, None]
        callbacks = [
            keras.callbacks.TensorBoard(place.workdir / "board"),
            keras.callbacks.ModelCheckpoint(str(place.workdir / "last.weights.h5"), save_weights_only=True),
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
            keras.callbacks.BackupAndRestore(str(place.statedir)),
            keras.callbacks.LambdaCallback(on_epoch_begin=crash),
        ]
        model.fit(tf.data.Dataset.from_tensor_slices((x, 3 * x)).shuffle(64).batch(8), epochs=5, callbacks=callbacks, verbose=0)
        return model, ol.Dir(place.workdir)

    @ol.workflow
    def main(workers: int) -> tuple[float, list[str]]:
        model, files = ol.task(fit, gang=ol.TensorFlow(workers), retries=1)(workers > 1)
        return float(model.layers[-1].kernel[0, 0]), sorted(os.listdir(files))
"""


@frameworks
@pytest.mark.parametrize(("workers", "legacy"), [(1, "0"), (2, "1")], ids=["keras-3", "tf-keras"])
@pytest.mark.usually("tf-keras")
def test_keras_fits_with_callbacks_resumes_and_is_a_result(project, workers, legacy):
    project.flow(FIT)
    slope, files = project.result("main", "--workers", workers, env={"TF_USE_LEGACY_KERAS": legacy})["result"]
    assert slope > 0.3
    assert files == ["board", "last.weights.h5"]
    assert [note["epoch"] for note in project.notes("epoch", own=workers - 1)] == [0, 1, 2, 2, 3, 4]


@frameworks
def test_keras_3_across_workers_gets_a_hint(project):
    project.flow(FIT)
    assert "TF_USE_LEGACY_KERAS=1" in project.oarlock("run", "flow.py", "main", "--workers=2", status=1).err


JAX = """
    import jax, jax.numpy as jnp, numpy as np
    from jax.sharding import NamedSharding, PartitionSpec as P

    START = jnp.zeros(())

    @ol.task(gang=ol.Jax(**eval(os.environ["GANG"])), retries=1, stall_timeout=os.environ.get("STALL"))
    def main() -> tuple[float, float]:
        place, mesh = ol.context(), jax.sharding.Mesh(np.array(jax.devices()), "data")
        assert (jax.process_index(), jax.process_count()) == (place.rank, place.world_size)
        own = np.full(2, place.rank + 1, "float32")
        x = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), own)
        step = jax.jit(lambda w, x: w - 0.1 * jax.grad(lambda w: jnp.mean((w - x) ** 2))(w))
        w = np.float32(START)
        for number in range(60):
            if (number, place.attempt, place.rank) == (5, 0, 1):
                exec(os.environ["FAULT"])
            w = np.float32(step(w, x))
        return float(jax.jit(jnp.sum)(x)), float(w)
"""


@frameworks
@pytest.mark.parametrize(
    ("env", "kind"),
    [
        ({"GANG": "{'nodes': 2}", "FAULT": "os.kill(os.getpid(), 9)"}, "signal"),
        ({"GANG": "{'procs_per_node': 2}", "FAULT": "1 / 0"}, "exception"),
        ({"GANG": "{'procs_per_node': 2}", "FAULT": "__import__('time').sleep(999)", "STALL": "4"}, "hang"),
    ],
    ids=["killed", "raises", "hangs"],
)
@pytest.mark.usually("killed")
def test_jax_sums_and_trains_across_processes_and_restarts_warm(project, env, kind):
    project.flow(JAX)
    run = project.result("main", env=env)
    assert run["result"] == pytest.approx([6, 1.5], abs=1e-4)
    first, second = run["jobs"][0]["attempts"]
    assert (first["failure"]["kind"], first["failure"]["rank"]) == (kind, 1)
    assert all("jax" in each["preloaded"] for each in second["starts"])


@frameworks
def test_jax_arrays_keep_their_64_bits(project):
    project.flow("""
        import jax, jax.numpy as jnp

        def make() -> jax.Array:
            return jnp.array(2**40 + 1)

        def add(x: jax.Array) -> jax.Array:
            return x + 1

        made = ol.task(make, env={"JAX_ENABLE_X64": "1"})()
        jax.config.update("jax_enable_x64", True)
        print(int(ol.task(add, gang=ol.Jax())(made)) - 2**40)
    """)
    assert project.run("python", "flow.py").out == "2\n"


@frameworks
def test_a_keras_model_of_one_s_own_class_travels(project):
    project.flow("""
        import keras, numpy as np

        class Twice(keras.Model):
            def call(self, x):
                return 2 * x

        @ol.task
        def same(model: Twice) -> Twice:
            return model

        print(float(same(Twice())(np.ones(1))[0]))
    """)
    assert project.run("python", "flow.py").out == "2.0\n"


def test_an_evaluator_neither_hides_a_stall_nor_gets_the_blame(project):
    project.flow("""
        @ol.task(gang=ol.TensorFlow(evaluator=1), stall_timeout=1)
        def main():
            while ol.context().role == "evaluator":
                sorted(map(lambda x: -x, range(999)))
            probe.wait_for("never")
    """)
    failure = project.result("main", status=1)["jobs"][0]["failure"]
    assert (failure["kind"], failure["rank"]) == ("hang", 0)
