"""Contenders take turns, so that the machine's noise falls on all of them alike."""

import contextlib
import dataclasses
import itertools
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil

from benchmarks import processes
from benchmarks.results import Measurement, is_peer
from tensorferry.cli.output import progress

SETTLE = 0.01  # Seconds for a contender's processes to finish up and go idle.
PATIENCE = 3  # Seconds a job, after which a contender stops if it has had a third of its rounds.
COLD, WARM_UP = -2, -1  # The rounds before the timed ones.
P99_CALLS = 1000
MANY_CALLS = 100  # Such calls are so short that one stall of the scheduler would decide their mean.

METHOD = {
    "size": "What one call moves: bytes, or the samples or keys that the workload names.",
    "median": "Seconds for a call: the median over the rounds of each round's mean, or of its "
    f"median if it has {MANY_CALLS} calls or more.",
    "p99": f"Seconds, over all single calls. Given only for {P99_CALLS} calls or more.",
    "start": "Seconds from no process to ready, with imports and buffers. One sample.",
    "first": "Seconds for the job's first call in fresh processes. One sample.",
    "cpu": "Processor seconds for a call, of all the contender's processes. A median.",
    "memory": "Bytes: peak proportional set size of those processes, anonymous and shared.",
}


def interleave(workload, size, contenders, rounds, *, verify_all=False):
    """Start the contenders, given by name, and measure each at each of its jobs.

    The cold and the last round are verified, or else all. A peer that fails is recorded as failed;
    any other failure is raised.
    """
    progress(f"  {workload}: {'; '.join(contenders)}")
    entrants = [_Entrant(name, contender) for name, contender in contenders.items()]
    jobs = list(dict.fromkeys(job for each in contenders.values() for job in each.jobs))
    with contextlib.ExitStack() as stack:
        for entrant in entrants:
            with entrant.recording_failure():
                entrant.start(stack)
        racing = entrants
        for number in range(COLD, rounds):
            last = [each for each in racing if each.ends_with(number, rounds)]
            for job, entrant in itertools.product(jobs, racing):
                if job in entrant.samples and not entrant.failure:
                    with entrant.recording_failure():
                        entrant.take_turn(job, number, entrant in last, verify_all)
            racing = [each for each in racing if each not in last]
    return [each.summary(workload, job, size) for each in entrants for job in each.samples]


@dataclasses.dataclass
class _Samples:
    """Those of one contender at one job."""

    first: float = 0
    rounds: list[list[float]] = dataclasses.field(default_factory=list)
    cpu: list[float] = dataclasses.field(default_factory=list)
    memory: int = 0


class _Entrant:
    def __init__(self, name, contender):
        self.name, self.contender, self.failure = name, contender, None
        self.samples = {job: _Samples() for job in contender.jobs}
        self.roots, self.start_up, self.spent = [], 0, 0

    @contextlib.contextmanager
    def recording_failure(self):
        try:
            yield
        except Exception as error:
            if not is_peer(self.name):
                raise
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            progress(f"  {self.name} failed: {reason}")
            self.failure = re.sub(r"/\S+", "PATH", reason)[:200]

    def start(self, stack):
        harness = psutil.Process()
        others, started = set(harness.children()), time.perf_counter()
        try:
            stack.enter_context(self.contender).start()
            self.start_up = time.perf_counter() - started
        finally:
            self.roots = list(set(harness.children()) - others)
            # The contender ends its own children, after which theirs could not be found.
            stack.callback(processes.kill_descendants, self.roots)
        processes.wait_until_idle(self.roots)

    def ends_with(self, number, rounds):
        """All its jobs end together, since one may need what another leaves."""
        slow = self.spent > PATIENCE * len(self.samples)
        return number + 1 >= (rounds / 3 if slow else rounds)

    def take_turn(self, job, number, last, verify_all):
        contender, samples = self.contender, self.samples[job]
        own, started = processes.with_descendants(self.roots), time.monotonic()
        contender.prepare(job)
        time.sleep(SETTLE)
        if number == COLD:
            samples.first = contender.run(job)[0]
        elif number == WARM_UP:
            samples.memory = self._run_watching_memory(job, own)
        else:
            before = processes.cpu_seconds(own)
            samples.rounds.append(contender.run(job))
            time.sleep(SETTLE)
            samples.cpu.append(processes.cpu_since(before, own) / len(samples.rounds[-1]))
        if last:
            samples.memory = max(samples.memory, processes.memory(own))
        if verify_all or last or number == COLD:
            contender.verify(job)
        contender.tidy(job)
        if number != COLD:
            self.spent += time.monotonic() - started

    def _run_watching_memory(self, job, own):
        """Looking slows the processes, so it is never done in a timed round."""
        with ThreadPoolExecutor(1) as thread:
            run, peak, ended = thread.submit(self.contender.run, job), 0, False
            while not ended:
                ended = wait([run], 2 * SETTLE).done
                peak = max(peak, processes.memory(own))
        run.result()
        return peak

    def summary(self, workload, job, size):
        if self.failure:
            return Measurement(workload, job, self.name, failure=self.failure)
        samples = self.samples[job]
        calls = np.concatenate(samples.rounds)
        found = Measurement(workload, job, self.name, size, len(samples.rounds), len(calls))
        typical = statistics.median if len(samples.rounds[0]) >= MANY_CALLS else statistics.fmean
        found.median = _short(statistics.median(map(typical, samples.rounds)))
        found.first = _short(samples.first)
        if len(calls) >= P99_CALLS:
            found.p99 = _short(np.percentile(calls, 99))
        if not self.contender.in_harness:
            found.start, found.cpu = _short(self.start_up), _short(statistics.median(samples.cpu))
            found.memory = samples.memory
        return found


def _short(seconds):
    return float(f"{seconds:.4g}")
