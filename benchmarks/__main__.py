"""Measure tensorferry beside its peers, and write the results, the page and the chart.

Run it with `make bench`, which sets up the peers and keeps them on loopback.
"""

import argparse
import datetime
import pkgutil
import sys
import time
import traceback

from benchmarks import machine, results
from benchmarks.contender import ROOT
from benchmarks.interleave import METHOD
from benchmarks.report import chart, page
from benchmarks.report.targets import targets
from benchmarks.suites import BY_DEFAULT, SUITES
from tensorferry.cli.output import progress

DOCS, SCRATCH = ROOT / "docs", ROOT / "build/bench"


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"of {', '.join(SUITES)}; by default all but vllm",
    )
    add("--rounds", type=int, help="timed rounds, in place of each suite's own number")
    add("--quick", action="store_true", help="one round, and write to build/bench, not to docs")
    add("--render", action="store_true", help="measure nothing, and report the saved results")
    options = parser.parse_args()
    for unknown in set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown!r}, only {', '.join(SUITES)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.render and options.suites:
        parser.error("--render measures nothing, so it takes no suite")
    if not options.render and not machine.has_only_loopback():
        parser.error("the peers listen and probe beyond loopback: run it by `make bench`")
    return options


def measure(name, rounds):
    function, usual_rounds = SUITES[name]
    started, versions = time.monotonic(), machine.versions(name)
    progress(name)
    found = list(pkgutil.resolve_name(f"benchmarks.suites.{function}")(rounds or usual_rounds))
    progress(f"  took {time.monotonic() - started:.0f} s")
    return results.Suite(str(datetime.date.today()), machine.machine(), versions, found)


def replace_suite(path, name, suite):
    suites = results.load(path).suites | {name: suite}
    in_order = {each: suites[each] for each in SUITES if each in suites}
    results.save(results.Results(METHOD, in_order), path)


def main():
    options = parse()
    folder, failed = SCRATCH if options.quick else DOCS, []
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "benchmark.json"
    for name in [] if options.render else options.suites or BY_DEFAULT:
        try:
            replace_suite(path, name, measure(name, options.rounds or int(options.quick)))
        except Exception:  # noqa: BLE001 - The other suites can still run.
            traceback.print_exc()
            failed.append(name)
    saved, prose = results.load(path), (DOCS / "performance.md").read_text()
    (folder / "performance.md").write_text(page.render(prose, saved))
    chart.draw(saved, folder / "benchmark.svg")
    print(targets(saved))
    print(f"\nThe rest is in {folder.relative_to(ROOT)}/performance.md.")
    if failed:
        sys.exit(f"These suites failed, and keep their older results: {' '.join(failed)}")


if __name__ == "__main__":
    main()
