"""The workflows in Oarlock."""

import sys

import oarlock as ol


@ol.task(cache=True)
def add(x: int) -> int:
    return x + 1


@ol.task(cache=True)
def double(x: int) -> int:
    return x * 2


@ol.task(cache=True)
def square(x: int) -> int:
    return x * x


@ol.task
def trivial(x: int) -> int:
    return x + 1


@ol.workflow
def chain(number: int) -> int:
    return square(double(add(number)))


@ol.workflow
def fan(number: int) -> int:
    return sum(trivial.map(range(number)))


if __name__ == "__main__":
    print({"chain": chain, "fan": fan}[sys.argv[1]](int(sys.argv[2])))
