"""A sender takes its blocks back while a copy from them is stuck half way."""

import mmap

import numpy as np
import pytest

from tensorferry import Aborted, KVEndpoint, KVLayout, PagedCache
from tensorferry.net.channel import Channel
from tests.handoff.test_draining import BlockedPages

LAYOUT = KVLayout(layers=2, kv_heads=1, head_dim=1024, block_size=16, dtype="float16")
TOKENS = LAYOUT.block_size


@pytest.fixture
def prefill(closing):
    return closing(KVEndpoint(PagedCache.allocate(LAYOUT, 2, framework="numpy")))


@pytest.fixture
def blocks():
    shape = 2, 2, LAYOUT.layers, TOKENS, 1, LAYOUT.head_dim
    return np.ndarray(shape, np.float16, mmap.mmap(-1, 2 * int(np.prod(shape)), mmap.MAP_PRIVATE))


@pytest.fixture
def decode(closing, blocks):
    return closing(KVEndpoint(PagedCache(LAYOUT, *np.moveaxis(blocks, 0, 2))))


@pytest.fixture
def pages(decode, blocks):
    """A copy into decode's block 0 waits until these are released."""
    yield (pages := BlockedPages(blocks[0]))
    pages.release()


@pytest.mark.parametrize("cancelled", [0, 1])
def test_any_write_that_is_taken_back_fails_a_copy_of_several(prefill, decode, pages, cancelled):
    link = prefill.connect([decode.address])
    writes = [link.write_cache("r", [0], TOKENS, layer=layer) for layer in range(2)]
    link.write_cache("later", [1], TOKENS)
    decode.expect("later", [1], TOKENS).wait(timeout=30)  # So both wait, and are copied together.
    incoming = decode.expect("r", [0], TOKENS)
    pages.await_writer()
    assert writes[cancelled].cancel()
    pages.release()
    with pytest.raises(Aborted, match="took back the blocks"):
        incoming.wait(timeout=30)


def test_a_cancelled_offer_fails_its_fetch_before_any_message_says_so(
    prefill, decode, pages, monkeypatch
):
    offer = prefill.offer("r", [0], TOKENS)
    incoming = decode.fetch([offer.ticket], [0], TOKENS)
    pages.await_writer()
    monkeypatch.setattr(Channel, "send", lambda *_: None)
    offer.cancel()
    pages.release()
    with pytest.raises(Aborted, match="took back the blocks"):
        incoming.wait(timeout=30)
