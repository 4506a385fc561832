"""Links go down and come back. rxe0 reaches only rxe1, and rxe2 only rxe3."""

import errno
import itertools

import numpy as np
import pytest

from tensorferry import KVLayout, PeerLost, Unavailable
from tensorferry.transfer.rdma import nics, recovery
from tensorferry.transfer.rdma.registry import Registry
from tests.handoff.sides import join
from tests.rdma.conftest import link_down
from tests.rdma.sides import BIG, TABLE, Big, Counting, on
from tests.support import eventually

pytestmark = [pytest.mark.rdma, pytest.mark.usefixtures("second_link", "hosts")]

LAYOUT = KVLayout(4, 1, 1024, 4, "int32")  # A request is several chains of reads.
requests = map("request {}".format, itertools.count())


@pytest.fixture(autouse=True)
def _short_delays(monkeypatch):
    monkeypatch.setattr(recovery, "FIRST_DELAY", 0.1)
    monkeypatch.setattr(recovery, "MAX_DELAY", 0.2)


def transfer(prefill, decode):
    """Its transport, and what it says of RDMA. The two sides must agree on both."""
    request = next(requests)
    decode.wipe()
    decode.expect(request)
    prefill.send(request)
    [report], [sent] = decode.wait(request, 60), prefill.wait(request)
    assert decode.has(request)
    assert (sent.transport, sent.skipped) == (report.transport, report.skipped)
    return report.transport, {n: why for n, why in report.skipped.items() if "rdma" in n}


def await_whole(prefill, decode):
    eventually(lambda: transfer(prefill, decode) == ("rdma", {}), 60)


def test_a_transfer_finishes_on_the_other_nic_and_the_first_is_used_again(here):
    prefill, decode = join(*(here("rdma", LAYOUT, **on(f"rxe{n}", f"rxe{n + 2}")) for n in (0, 1)))
    with link_down(0):
        transport, skipped = transfer(prefill, decode)
    assert transport == "rdma"
    assert "retry counter exceeded" in skipped["rdma on rxe1:1 to rxe0:1"]
    await_whole(prefill, decode)
    with Counting("rxe0", "rxe2") as sent:
        transfer(prefill, decode)
    assert min(sent.values()) > 10


def test_with_no_nic_left_it_finishes_by_tcp_and_later_ones_return_to_rdma(here):
    prefill, decode = join(*(here(None, LAYOUT, **on(name)) for name in ("rxe0", "rxe1")))
    with link_down(0):
        transport, skipped = transfer(prefill, decode)
        assert (transport, "a read on rxe1 failed" in skipped["rdma"]) == ("tcp", True)
        eventually(lambda: "rxe1:1: the port is down" in transfer(prefill, decode)[1]["rdma"], 30)
    await_whole(prefill, decode)
    with Counting("rxe0") as sent:
        transfer(prefill, decode)
    assert sent["rxe0"] > 100


def test_a_connection_made_during_an_outage_moves_to_rdma_after_it(here):
    with link_down(0):
        prefill, decode = join(here(**on("rxe0")), here(**on("rxe1")))
        assert transfer(prefill, decode)[0] == "tcp"
        with pytest.raises(Unavailable, match="the port is down"):
            join(prefill, here("rdma", **on("rxe1")))
    await_whole(prefill, decode)


@pytest.mark.parametrize(("sources_link", "waits"), [(0, False), (2, True)])
def test_ports_that_nobody_named_are_waited_for_only_if_one_host_has_some_up(
    here, monkeypatch, sources_link, waits
):
    select = nics.select
    monkeypatch.setattr(nics, "select", lambda *given: select(*given)._replace(is_named=False))
    with link_down(0):
        prefill, decode = join(here(**on(f"rxe{sources_link}")), here(**on("rxe1")))
        assert transfer(prefill, decode)[0] == "tcp"
    [producer] = decode.endpoint._endpoint._connections._peers
    assert (producer.reader.native() is None) == waits


def test_when_the_nearest_nics_cannot_meet_spare_ones_do(here, monkeypatch):
    select = nics.select

    def first_is_nearest(*given):
        selection = select(*given)
        return selection._replace(nics=selection.nics[:1], spare=selection.nics[1:])

    monkeypatch.setattr(nics, "select", first_is_nearest)
    prefill = here("rdma", LAYOUT, **on("rxe0", "rxe2"))
    decode = here("rdma", LAYOUT, **on("rxe3", "rxe1"))
    join(prefill, decode)
    with Counting("rxe0", "rxe2") as sent:
        transport, skipped = transfer(prefill, decode)
    assert (transport, list(skipped)) == ("rdma", ["rdma on rxe3:1 to rxe0:1"])
    assert min(sent.values()) > 10


@pytest.mark.slow
def test_a_link_that_fails_in_the_middle_of_a_transfer_loses_no_byte(closing):
    source, reader = closing(Big(1, ["rxe0", "rxe2"])), closing(Big(0, ["rxe1", "rxe3"]))
    source.words[...] = np.arange(1, source.words.size + 1).reshape(source.words.shape)
    tokens = 2 * BIG.block_size
    incoming = reader.endpoint.fetch([source.offer("r", tokens)], TABLE, tokens)
    eventually(lambda: reader.words[0, 0, 0].any(), 60)
    with link_down(0):
        report = incoming.wait(timeout=100)
    assert "rdma on rxe1:1 to rxe0:1" in report.skipped
    assert np.array_equal(reader.words[:, :, :2], source.words[:, :, :2])
    assert not reader.words[:, :, 2:].any()


@pytest.mark.slow
def test_a_demand_for_rdma_fails_with_the_last_nic_and_works_once_it_is_back(here):
    prefill, decode = join(here("rdma", **on("rxe0")), here(**on("rxe1")))
    with link_down(0), pytest.raises(PeerLost, match="a read on rxe1"):
        transfer(prefill, decode)
    assert transfer(*join(prefill, decode)) == ("rdma", {})


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_staged_gpu_memory_goes_on_by_tcp_and_returns_to_rdma(double_gpu, here):
    prefill, decode = join(*(here(gpu=name == "rxe0", **on(name)) for name in ("rxe0", "rxe1")))
    with link_down(0):
        assert transfer(prefill, decode)[0] == "tcp"
    await_whole(prefill, decode)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("on_gpu", ["rxe0", "rxe1"])
def test_a_staging_slot_that_cannot_be_registered_counts_as_a_failed_nic(
    double_gpu, here, monkeypatch, on_gpu
):
    def refuse(*_, **__):
        raise OSError(errno.ENOMEM, "no locked memory")

    prefill, decode = join(*(here(gpu=name == on_gpu, **on(name)) for name in ("rxe0", "rxe1")))
    with monkeypatch.context() as patch:
        patch.setattr(Registry, "slot_keys", refuse)
        transport, skipped = transfer(prefill, decode)
    assert (transport, "cannot stage GPU memory" in skipped["rdma"]) == ("tcp", True)
    await_whole(prefill, decode)
