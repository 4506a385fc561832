"""A trainer of two ranks, and engines that must only ever load a whole version."""

import contextlib
import functools

import numpy as np

import tensorferry as tf
from tests.soak.actor import payload
from tests.soak.clients import Client

_SHAPE, _NAMES = (256, 256), ["layers.0.w", "layers.1.w", "embed"]


def _tensor(version, name):
    return payload(f"{version} {name}", 256 * 256).reshape(_SHAPE)


class _WeightsClient(Client):
    @functools.cache  # noqa: B019 - It lives as long as its process.
    def sync(self, node):
        return tf.WeightSync(self.store(node), "policy", keep=2)


class Trainer(_WeightsClient):
    """As after a collective, it is at the other rank's version, or one past what both have done."""

    def __init__(self, *, rank, **options):
        super().__init__(**options)
        self.rank = rank
        self.expected += (tf.Unavailable,)  # Its killed self may still have the rank's lock.

    def step(self):
        ours, theirs = (self.read(f"{self.site}.version{r}", 0) for r in (self.rank, 1 - self.rank))
        version, start = max(theirs, ours + (ours == theirs)), 128 * self.rank
        own = {n: tf.Shard(_tensor(version, n)[start:][:128], _SHAPE, (start, 0)) for n in _NAMES}
        own["norm"] = payload(f"{version} norm", 64)
        with contextlib.suppress(*(tf.LayoutMismatch, tf.Missing) * self.clustered):
            # A node that comes back without its last writes may leave a gap.
            self.sync(self.any_node()).publish(version, own, self.rank, 2)
        self.post(f"{self.site}.version{self.rank}", version)
        return True


class Loader(_WeightsClient):
    """It holds each version open for a step, while newer ones come."""

    held = None

    def step(self):
        held, self.held = self.held, None
        with contextlib.suppress(tf.Missing):
            self.held = self.sync(self.any_node()).open()
        if not held:
            return False
        weights, start = held, self.random.choice([0, 128])
        outs = {name: np.zeros((256, 128), "i4") for name in _NAMES}
        with weights:
            try:
                weights.copy_to({n: tf.Shard(out, _SHAPE, (0, start)) for n, out in outs.items()})
                assert (weights["norm"] == payload(f"{weights.version} norm", 64)).all()
            except tf.Missing:
                # A remote client's hold ends with its node, even at a clean stop.
                assert self.clustered or self.transport == "tcp"
                return False
        for name, out in outs.items():
            assert (out == _tensor(weights.version, name)[:, start:][:, :128]).all(), name
        self.note("loaded", weights.version)
        return True
