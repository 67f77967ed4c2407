"""The workflows in Flyte 2, run locally. Its tasks are quickest as coroutines."""

import asyncio
import sys

import flyte

env = flyte.TaskEnvironment(name="bench")


@env.task(cache="auto")
async def add(x: int) -> int:
    return x + 1


@env.task(cache="auto")
async def double(x: int) -> int:
    return x * 2


@env.task(cache="auto")
async def square(x: int) -> int:
    return x * x


@env.task
async def trivial(x: int) -> int:
    return x + 1


@env.task
async def chain(x: int) -> int:
    return await square(await double(await add(x)))


@env.task
async def fan(count: int) -> int:
    return sum(await asyncio.gather(*map(trivial, range(count))))


if __name__ == "__main__":
    flyte.init()
    run = flyte.with_runcontext(mode="local").run(globals()[sys.argv[1]], int(sys.argv[2]))
    print(run.outputs()[0])
