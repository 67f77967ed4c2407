"""The workflows in Metaflow, run locally. It has no cache."""

import os

from metaflow import FlowSpec, Parameter, step


class Chain(FlowSpec):
    number = Parameter("number", type=int)

    @step
    def start(self) -> None:
        self.x = self.number + 1
        self.next(self.double)

    @step
    def double(self) -> None:
        self.x *= 2
        self.next(self.end)

    @step
    def end(self) -> None:
        print(self.x * self.x)


class Fan(FlowSpec):
    number = Parameter("number", type=int)

    @step
    def start(self) -> None:
        self.items = list(range(self.number))
        self.next(self.trivial, foreach="items")

    @step
    def trivial(self) -> None:
        self.x = self.input + 1
        self.next(self.join)

    @step
    def join(self, inputs: list["Fan"]) -> None:
        self.total = sum(each.x for each in inputs)
        self.next(self.end)

    @step
    def end(self) -> None:
        print(self.total)


if __name__ == "__main__":
    {"chain": Chain, "fan": Fan}[os.environ["FLOW"]]()
