"""What a run leaves behind. The report is made from this alone."""

import json
from pathlib import Path

import msgspec


class Measurement(msgspec.Struct, omit_defaults=True):
    """One contender at one job of one workload. Times are in seconds, for one call."""

    workload: str
    job: str
    contender: str
    size: int = 0  # What a call moves: bytes, or the samples or keys that the workload names.
    rounds: int = 0
    calls: int = 0  # In all of those rounds.
    median: float | None = None
    p99: float | None = None
    start: float | None = None
    first: float | None = None
    cpu: float | None = None
    memory: int | None = None
    failure: str | None = None


class Suite(msgspec.Struct):
    date: str
    machine: dict[str, str]
    versions: dict[str, str]
    measurements: list[Measurement]


class Results(msgspec.Struct):
    method: dict[str, str] = {}
    suites: dict[str, Suite] = {}

    def find(self, workload, job, contender):
        """One with no figures, if it was not measured."""
        wanted = workload, job, contender
        every = (each for suite in self.suites.values() for each in suite.measurements)
        found = (each for each in every if (each.workload, each.job, each.contender) == wanted)
        return next(found, Measurement(*wanted))


def is_ours(contender):
    return contender.startswith("tensorferry")


def is_peer(contender):
    return not is_ours(contender) and not contender.startswith("bare")


def load(path: Path) -> Results:
    return msgspec.json.decode(path.read_bytes(), type=Results) if path.exists() else Results()


def save(results: Results, path: Path) -> None:
    path.write_text(_dump(msgspec.to_builtins(results)) + "\n")


def _dump(value, indent=""):
    """JSON with a line for each measurement, so that a diff is readable."""
    deeper = indent + "  "
    if isinstance(value, list):
        lines, ends = list(map(json.dumps, value)), "[]"
    elif isinstance(value, dict):
        lines, ends = [f"{json.dumps(k)}: {_dump(v, deeper)}" for k, v in value.items()], "{}"
    else:
        return json.dumps(value)
    return ends[0] + ",".join(f"\n{deeper}{line}" for line in lines) + f"\n{indent}{ends[1]}"
