"""The workflows in flytekit, run locally."""

import sys

from flytekit import Cache, map_task, task, workflow


@task(cache=Cache(version="1"))
def add(x: int) -> int:
    return x + 1


@task(cache=Cache(version="1"))
def double(x: int) -> int:
    return x * 2


@task(cache=Cache(version="1"))
def square(x: int) -> int:
    return x * x


@task
def trivial(x: int) -> int:
    return x + 1


@workflow
def chain(x: int) -> int:
    return square(x=double(x=add(x=x)))


@workflow
def fan(items: list[int]) -> list[int]:
    return map_task(trivial)(x=items)


if __name__ == "__main__":
    number = int(sys.argv[2])
    print(chain(x=number) if sys.argv[1] == "chain" else sum(fan(items=list(range(number)))))
