import pytest

from benchmarks.long_run import Run

MIB = 1 << 20


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_node_stays_flat_under_a_million_rows_with_rewrites_and_drops():
    tenths = []
    with Run() as run:
        for _ in range(10):
            for _ in range(100):
                run.step()
            tenths.append(run.usage())
        assert run.queue.stats()["dropped_stale"] > 100_000
    _, settled, *later = tenths
    for each in later:
        assert each.memory <= settled.memory + 4 * MIB
        assert each.descriptors <= settled.descriptors + 2  # The disk's thread may be at a file.
        assert each.threads == settled.threads
        assert each.disk <= 1.5 * settled.disk
        assert each.arena <= settled.arena + 32 * MIB
