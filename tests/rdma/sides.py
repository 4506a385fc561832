"""Endpoints on Soft-RoCE devices, and the counting of their packets."""

import numpy as np

from tensorferry import KVEndpoint, KVLayout, PagedCache
from tests.rdma.conftest import packets
from tests.support import eventually

BIG = KVLayout(2, 1, 1, 32768, "int32")
TABLE, WHOLE = list(range(12)), 12 * BIG.block_size


def on(*names):
    return {"endpoint": {"nics": names}}


class Counting:
    """The packets that each device sends within a block."""

    def __init__(self, *devices):
        self.sent = {device: -packets(device) for device in devices}

    def __enter__(self):
        return self.sent

    def __exit__(self, *_):
        for device in self.sent:
            self.sent[device] += packets(device)


class Big:
    """So many pieces that moving them takes a minute. A sender's words are 1, a receiver's 0."""

    def __init__(self, fill, names, transport="rdma"):
        self.words = np.full((2, 2, len(TABLE), BIG.block_size, 1, 2), fill, np.int32)[..., :1]
        cache = PagedCache(BIG, *self.words)
        self.endpoint = KVEndpoint(cache, nics=names, transport=transport)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.endpoint.close()

    def offer(self, request, tokens=WHOLE):
        return self.endpoint.offer(request, TABLE, tokens).ticket

    def begin(self, ticket):
        """Returns once bytes are arriving."""
        incoming = self.endpoint.fetch([ticket], TABLE, WHOLE)
        eventually(lambda: self.words[0, 0, :, 0, 0, 0].any() or incoming.done(), 60)
        return incoming

    def fetch_one(self, ticket):
        self.words[:, :, 0, 0] = 0
        report = self.endpoint.fetch([ticket], TABLE, 1).wait(timeout=60)
        assert self.words[:, :, 0, 0].all()
        return report
