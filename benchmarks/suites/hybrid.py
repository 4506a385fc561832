"""The hand-off of models with windows and recurrent states, beside a bare copy."""

from benchmarks.contender import Contender, OneProcess
from benchmarks.interleave import interleave
from benchmarks.sides import check
from benchmarks.sides.hybrid import MODELS, needed_bytes

JOB = "hand-off"


class Ours(Contender):
    def __init__(self, model):
        super().__init__(JOB)
        self.model, self.requests = model, 0

    def start(self):
        self.prefill, self.decode = self.workers(*[("hybrid:Rank", self.model)] * 2)
        self.prefill.call("connect", self.decode.call("address"))

    def run(self, job):
        self.requests += 1
        self.decode.call("expect", str(self.requests))
        self.decode.start("wait")
        started = self.prefill.call("write", str(self.requests))
        return [self.decode.result() - started]

    def verify(self, job):
        self.prefill.start("digest")
        check(self.decode.call("digest") == self.prefill.result())


def usual(rounds):
    for model in MODELS:
        bare = OneProcess([JOB], "hybrid:BareCopy", model)
        entrants = {"tensorferry, shm": Ours(model), "bare copy": bare}
        yield from interleave(model, needed_bytes(model), entrants, rounds)
