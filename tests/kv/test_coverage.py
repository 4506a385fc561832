import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensorferry.kv.coverage import BlockCoverage, Box, Coverage


def ranges(limit):
    return st.tuples(st.integers(0, limit), st.integers(0, limit)).map(lambda r: range(*sorted(r)))


def cells(box):
    return np.ix_(box.heads, box.tokens)


@given(
    wanted=st.builds(Box, ranges(3), ranges(12)),
    writes=st.lists(st.tuples(st.sets(st.integers(0, 1)), st.builds(Box, ranges(3), ranges(12)))),
)
def test_each_wanted_cell_is_claimed_exactly_once(wanted, writes):
    coverage, missing = Coverage(2, wanted), np.zeros((2, 3, 12), int)
    missing[(slice(None), *cells(wanted))] = 1
    for layers, offered in writes:
        expected = missing.copy()
        for layer in layers:
            expected[layer][cells(offered)] = 0
        for box, claimed_layers in coverage.claim(layers, offered).items():
            coverage.arrive(box, claimed_layers)
            for layer in claimed_layers:
                missing[layer][cells(box)] -= 1
        assert np.array_equal(missing, expected)
        assert coverage.has_layer(1) == (not missing[1].any())
        assert coverage.complete == (not missing.any())


@given(end=st.integers(1, 12), writes=st.lists(ranges(12)))
def test_an_encoded_block_is_claimed_once_all_its_wanted_tokens_are_announced(end, writes):
    coverage = BlockCoverage(1, Box(range(1), range(end)), 4)
    announced, claimed = set(), []
    for tokens in writes:
        announced |= set(tokens)
        claimed += [t for box in coverage.claim([0], Box(range(1), tokens)) for t in box.tokens]
        blocks = [set(range(first, min(first + 4, end))) for first in range(0, end, 4)]
        assert sorted(claimed) == sorted(t for block in blocks if block <= announced for t in block)
