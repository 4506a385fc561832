"""The tables that SGLang gives its transfer engine, through ours and through Mooncake's."""

from benchmarks.contender import Contender
from benchmarks.interleave import interleave
from benchmarks.sides import check
from benchmarks.sides.sglang import Work
from benchmarks.suites.kv import JOB, MOONCAKE_TCP

WORKLOADS = {
    "SGLang, same TP": Work(1, 1),
    "SGLang, same TP, fresh pools": Work(1, 1, is_fresh=True),
    "SGLang, TP 2 to 1": Work(2, 1),
    "SGLang, TP 1 to 4": Work(1, 4),
}


class Engine(Contender):
    def __init__(self, work, side, *arguments, env=None):
        super().__init__(JOB)
        self.sides = [(f"sglang:{side}", work, is_prefill, *arguments) for is_prefill in (1, 0)]
        self.env, self.seed = env, 0

    def start(self):
        self.prefill, self.decode = self.workers(*self.sides, env=self.env)
        self.peer = self.decode.call("describe")

    def run(self, job):
        self.seed += 1
        return [self.prefill.call("send", self.seed, *self.peer)]

    def verify(self, job):
        self.prefill.start("digest", self.seed)
        check(self.decode.call("digest", self.seed) == self.prefill.result())


def tables(rounds):
    for name, work in WORKLOADS.items():
        entrants = {
            f"tensorferry, {each}": Engine(work, "Ours", each) for each in ("process", "tcp")
        }
        entrants["Mooncake"] = Engine(work, "Mooncake", env=MOONCAKE_TCP)
        yield from interleave(name, work.nbytes, entrants, rounds)
