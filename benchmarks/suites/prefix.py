"""PrefixCache beside the bare copy, and vLLM's time to first token with and without it."""

from benchmarks.contender import ROOT, Contender, OneProcess
from benchmarks.interleave import interleave
from benchmarks.sides import check, timed
from benchmarks.suites.kv import KV, BareCopy
from tensorferry import PrefixCache, Store
from tensorferry.cli.local_bench import checksums, filled_pool


class Prefixes(Contender):
    """Each round saves from new blocks, and then loads into new blocks of another pool."""

    in_harness = True

    def start(self):
        store = self.enter_context(Store(capacity="1GiB"))
        self.pools = [filled_pool(KV.layout, KV.pool, shared=True) for _ in range(2)]
        self.saver, self.loader = (PrefixCache(store, pool, model="m") for pool in self.pools)
        self.tokens, self.seed = list(range(KV.tokens)), 0

    def prepare(self, job):
        if job == "save":
            self.saver.clear()
            self.seed += 1

    def run(self, job):
        call = self.saver.save if job == "save" else self.loader.load
        seconds, self.count = timed(call, self.tokens, KV.tables(self.seed)[job == "load"])
        return [seconds]

    def verify(self, job):
        check(self.count == KV.tokens)
        if job == "load":
            saved, loaded = map(checksums, self.pools, KV.tables(self.seed))
            check(saved == loaded)


def copies(rounds):
    contenders = {"tensorferry": Prefixes("save", "load"), "bare copy": BareCopy(KV)}
    return interleave("prefix", KV.nbytes, contenders, rounds)


class Vllm(OneProcess):
    """All servers that share `texts` must give the same token."""

    def __init__(self, stored, texts):
        super().__init__(["first token"], "vllm:Server", stored)
        self.texts = texts

    def start(self):
        [self.worker] = self.workers(self.side, python=[ROOT / ".venv-engines/bin/python"])

    def verify(self, job):
        self.texts.add(self.worker.call("verify", job))
        check(len(self.texts) == 1)


def first_token(rounds):
    texts = set()
    contenders = {"vLLM": Vllm(False, texts), "tensorferry": Vllm(True, texts)}
    return interleave("1,900 tokens", 1900, contenders, rounds, verify_all=True)
