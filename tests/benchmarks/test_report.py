import re

import pytest

from benchmarks import results
from benchmarks.report import page
from benchmarks.report.bars import bars
from benchmarks.report.grid import Column, Row, duration, grid
from benchmarks.report.targets import targets
from benchmarks.results import Measurement, Results, Suite
from benchmarks.suites import SUITES
from tests.support import ROOT

COMMITTED = results.load(ROOT / "docs/benchmark.json")
PAGE = (ROOT / "docs/performance.md").read_text()
COLUMNS = [Column("Ours", "tensorferry"), Column("Ray", "Ray"), Column("Bare", "bare")]


def of(*measurements):
    return Results(suites={"store": Suite("2026-01-01", {}, {}, list(measurements))})


def medians(workload, job, seconds):
    return [Measurement(workload, job, name, 10**9, 3, 3, each) for name, each in seconds.items()]


def row(seconds, columns=COLUMNS, metric="median"):
    table = grid(of(*medians("w", "j", seconds)), "", columns, [Row("r", "w", "j", metric)])
    return table.splitlines()[2]


def test_the_page_and_the_chart_say_what_the_committed_results_do():
    assert page.render(PAGE, COMMITTED) == PAGE, "Run `make bench ARGS=--render`."
    texts = re.findall(r">([^<]+)</text>", (ROOT / "docs/benchmark.svg").read_text())
    assert [text for text in texts if re.match(r"[\d.]+x ", text)] == [
        bar.note for bar in bars(COMMITTED)
    ]


def test_the_committed_results_fill_every_table_and_target():
    assert list(COMMITTED.suites) == list(SUITES)
    assert "not measured" not in (PAGE + targets(COMMITTED)).lower()


def test_saved_results_load_unchanged(tmp_path):
    results.save(COMMITTED, tmp_path / "copy.json")
    assert results.load(tmp_path / "copy.json") == COMMITTED


def test_a_faster_peer_is_marked_and_a_faster_limit_is_not():
    seconds = {"tensorferry": 2, "Ray": 1, "bare": 0.5}
    assert row(seconds) == "| r | 2.00 s | **1.00 s** | 500 ms | Ray over Ours |"
    assert row(seconds, metric="GB/s") == "| r | 0.500 | **1.00** | 2.00 | Ray over Ours |"
    assert row(seconds | {"Ray": 3}) == "| r | 2.00 s | 3.00 s | 500 ms |  |"


def test_a_peer_of_another_league_does_not_win():
    columns = [Column("Ours", "tensorferry", "tcp"), Column("Ray", "Ray")]
    assert row({"tensorferry": 2, "Ray": 1}, columns) == "| r | 2.00 s | 1.00 s |  |"


def test_a_failed_peer_is_shown_with_its_reason():
    found = of(*medians("w", "j", {"tensorferry": 1}), Measurement("w", "j", "Ray", failure="Full"))
    table = grid(found, "", COLUMNS, [Row("r", "w", "j")])
    assert "| r | 1.00 s | failed |" in table
    assert "Ray failed at w: `Full`" in table


@pytest.mark.parametrize(
    ("write", "read", "ending"),
    [
        (0.5, 0.125, "| 2x, 8x | 2.00x, 8.00x | met |"),
        (2, 0.125, "| **0.500x**, 8.00x | **missed** |"),
        (0.5, None, "| 2.00x, none | not measured |"),
    ],
)
def test_a_target_is_met_only_if_each_of_its_figures_is(write, read, ending):
    found = of(
        *medians("1 KiB", "write", {"tensorferry, numpy": write, "Redis": 1}),
        *medians("1 KiB", "read", {"tensorferry, numpy": read, "Redis": 1}),
    )
    [line] = (line for line in targets(found).splitlines() if "1 KiB to Redis" in line)
    assert line.endswith(ending)


def test_a_bar_is_against_the_fastest_peer():
    found = of(*medians("1 KiB", "write", {"tensorferry, numpy": 2, "Ray": 8, "Redis": 1}))
    assert [bar.note for bar in bars(found)] == ["0.50x Redis"]


def test_durations_round_into_the_next_unit():
    assert list(map(duration, (0.9996e-3, 9.996e-6, -4e-5))) == ["1.00 ms", "10.0 µs", "-40.0 µs"]


def test_a_page_that_has_lost_a_marker_is_refused():
    with pytest.raises(ValueError, match="one marker for each"):
        page.render(PAGE.replace("<!-- store -->", ""), COMMITTED)
