"""What runs in the contenders' processes. Each imports only its own library, when it starts."""

import time

import numpy as np
import xxhash


class Side:
    """The other end of a `OneProcess` contender."""

    def prepare(self, job):
        pass

    def tidy(self, job):
        pass


def timed(call, *arguments, **options):
    """Its seconds, and its result."""
    started = time.perf_counter()
    result = call(*arguments, **options)
    return time.perf_counter() - started, result


def check(same):
    if not same:
        raise ValueError("The bytes that arrived are not those that were sent.")


def digest(arrays):
    state = xxhash.xxh3_64()
    for array in arrays:
        state.update(np.ascontiguousarray(array))
    return state.intdigest()


def noise(nbytes, seed=None):
    """Random bytes in touched memory. Seen as floats they are finite, so they compare equal."""
    words = np.random.default_rng(seed).bit_generator.random_raw(nbytes // 8)
    words &= 0x3FFF_FFFF_3FFF_FFFF
    return words.view(np.uint8)


def native_copier():
    """The machine's limit for a copy between two lists of arrays: all cores, streaming stores."""
    from tensorferry._native import Gate, Walk, copy

    gate = Gate()
    return lambda sources, outs: copy(Walk.over(sources), Walk.over(outs), gate)
