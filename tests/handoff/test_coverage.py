import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensorferry.handoff.receive.coverage import BlockCoverage, Coverage
from tensorferry.transfer.planner import Slice

BOTH = frozenset([0, 1])


def ranges(limit):
    return st.tuples(st.integers(0, limit), st.integers(0, limit)).map(lambda r: range(*sorted(r)))


boxes = st.tuples(ranges(12), ranges(3), ranges(2))
shard_sets = st.frozensets(st.integers(0, 1))


def cells(piece):
    return np.ix_(sorted(piece.shards), *piece.box)


@given(wanted=boxes, writes=st.lists(st.builds(Slice, boxes, shard_sets)))
def test_each_wanted_cell_is_claimed_exactly_once(wanted, writes):
    coverage, missing = Coverage([Slice(wanted, BOTH)]), np.zeros((2, 12, 3, 2), int)
    missing[cells(Slice(wanted, BOTH))] = 1
    for offered in writes:
        expected = missing.copy()
        expected[cells(offered)] = 0
        assert coverage.lacking(offered) == {n for n in BOTH if (missing != expected)[n].any()}
        claims = coverage.claim([offered])
        assert not coverage.lacking(offered)
        assert coverage.has(frozenset([1])) == (not missing[1].any())  # Claimed is not arrived.
        assert coverage.complete == (not missing.any())
        coverage.arrive(claims)
        for claim in claims:
            missing[cells(claim)] -= 1
        assert np.array_equal(missing, expected)
        assert coverage.has(frozenset([1])) == (not missing[1].any())
        assert coverage.complete == (not missing.any())


@given(end=st.integers(1, 16), writes=st.lists(st.tuples(ranges(16), shard_sets)))
def test_an_encoded_block_is_claimed_once_all_its_wanted_tokens_are_announced(end, writes):
    coverage = BlockCoverage([Slice((range(end), range(1)), BOTH)], 4)
    blocks = [range(first, first + 4) for first in range(0, end, 4)]
    announced, claims = [set(range(end, 16)), set(range(end, 16))], []
    for tokens, shards in writes:
        claims += coverage.claim([Slice((tokens, range(1)), shards)])
        for shard in shards:
            announced[shard] |= set(tokens)
        for shard in BOTH:
            claimed = sorted(t for claim in claims if shard in claim.shards for t in claim.box[0])
            assert claimed == [t for b in blocks if set(b) <= announced[shard] for t in b]
