"""The harnesses keep working between runs of `make fuzz`, which alone needs atheris."""

import importlib

import pytest

from tests.fuzz import HARNESSES, mutation


@pytest.mark.parametrize("name", HARNESSES)
def test_seeds_and_their_first_mutants_pass_the_harness_checks(name):
    harness = importlib.import_module(f"tests.fuzz.{name}")
    format = getattr(harness, "FORMAT", mutation.MSGPACK)
    inputs = harness.seeds()
    inputs += filter(None, [mutation.mutate(d, n, format) for d in inputs for n in range(8)])
    assert len(set(inputs)) > len(harness.seeds())
    for data in inputs:
        harness.check(data)
