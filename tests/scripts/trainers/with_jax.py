import os

import jax
import numpy as np
import progress


def train():
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), jax.P("data"))
    x, weight = jax.make_array_from_process_local_data(sharding, np.ones(2, "float32")), np.float32(0)
    update = jax.jit(
        lambda weight, x: weight - 0.01 * jax.grad(lambda weight: ((weight - x) ** 2).mean())(weight)
    )
    for step in range(1, progress.STEPS + 1):
        progress.stepped(step, weight := np.float32(update(weight, x)))


if __name__ == "__main__":
    jax.distributed.initialize(f"localhost:{os.environ['MASTER_PORT']}", 2, int(os.environ["RANK"]))
    train()
