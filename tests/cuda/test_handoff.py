"""The hand-off with caches on a GPU, between processes. tests/kv runs its whole suite there too."""

import contextlib
import dataclasses
import gc
import threading
import time

import numpy as np
import pytest

from tensorferry import (
    Aborted,
    CudaError,
    KVEndpoint,
    PagedCache,
    PeerLost,
    Timeout,
    Unavailable,
    make_ticket,
)
from tensorferry.cuda.copies import on_host
from tensorferry.kv.cache import memory_of
from tensorferry.transfer.plan import Pieces
from tests.cuda import machine
from tests.cuda.machine import (
    Mirrored,
    Stall,
    call,
    capturing,
    count,
    on_gpu,
)
from tests.cuda.marks import slow_on_the_double
from tests.cuda.test_runtime import pooled
from tests.handoff.sides import (
    DESTINATION,
    LARGE,
    LAYOUT,
    SOURCE,
    TOKENS,
    Host,
    Side,
    Spec,
    hand_over,
    join,
)
from tests.support import eventually, resume, stop

WHOLE = list(range(16)), 16 * LARGE.block_size
both_ways = pytest.mark.parametrize("way", ["cuda-ipc", "tcp"])


class GpuHost(Host):
    def count(self, name):
        return count(name)

    def set_device(self, number):
        machine.cuda.runtime().set_device(number)


@pytest.fixture
def here(gpu, closing):
    return lambda *args, **options: closing(Side(Spec(*args, **{"gpu": True} | options)))


@pytest.fixture
def there(gpu, spawn):
    def start(*args, **options):
        worker = spawn(GpuHost)
        worker.call("open", Spec(*args, **{"gpu": True} | options))
        return worker

    return start


@both_ways
def test_layouts_are_converted_by_stream_and_by_ticket(here, there, way):
    prefill = there()
    small_blocks = dataclasses.replace(LAYOUT, block_size=3)
    for sender, receiver in [
        ({}, {}),
        ({"tp": 2}, {"tp": 4, "order": (0, 1, 2, 3)}),
        ({"tp": 8, "order": (3, 2, 1, 0)}, {"layout": small_blocks}),
        ({"scales": "float32"}, {"scales": "float32", "tp": 2}),
    ]:
        prefill.call("open", Spec(way, gpu=True, **sender))
        decode, table = here(way, **receiver), [*DESTINATION, 15]
        join(prefill, decode)
        decode.expect("r", table, start=5)
        prefill.call("compute", "r")
        for layer in range(LAYOUT.layers):
            prefill.call("write", "r", layer=layer)
        assert decode.wait("r")[0].transport == way
        prefill.call("wait", "r")
        assert decode.holds(("r", table, TOKENS, 5))
        decode.fetch("r", prefill.call("offer", "r"), table)
        decode.wait("r")
        assert decode.holds(("r", table, TOKENS))


def test_the_fastest_way_is_chosen_for_each_kind_of_memory_and_staging_is_reported(here, there):
    prefill = there()
    for sender, receiver, way, why in [
        ({"gpu": True}, True, "cuda-ipc", None),
        ({"gpu": True}, False, "tcp", "destination is in host memory"),
        ({"gpu": False}, True, "shm", "source is in host memory"),
        ({"gpu": False, "shared": False}, True, "process", "source is in host memory"),
        ({"gpu": True, "transport": "tcp"}, True, "tcp", "demanded"),
    ]:
        prefill.call("open", Spec(layout=LARGE, **sender))
        _, decode = join(prefill, here(layout=LARGE, gpu=receiver))
        prefill.call("compute", "r", *WHOLE)
        prefill.call("write", "r", *WHOLE)
        decode.expect("r", WHOLE[0][::-1], WHOLE[1])
        [report] = decode.wait("r", 60)
        assert decode.holds(("r", WHOLE[0][::-1], WHOLE[1]))
        assert (report.transport, bool(report.skipped)) == (way, bool(why))
        assert not why or why in report.skipped["cuda-ipc"]
        assert not why or "staged through pinned" in report.skipped["cuda-ipc"]
    with pytest.raises(Unavailable, match="the source is on a GPU"):
        join(here("shm"), here())
    with pytest.raises(Unavailable, match="the source is in host memory"):
        join(here("cuda-ipc", gpu=False), here(gpu=False))


def test_memory_with_no_handle_is_staged_and_the_report_says_so(here, there, monkeypatch):
    decode, demanding = there(), here("cuda-ipc")
    monkeypatch.setattr(machine.cuda.Runtime, "malloc", lambda _, nbytes: pooled(nbytes))
    prefill = here()
    report = hand_over(*join(prefill, decode), "r")
    assert report.transport == "tcp"
    assert "no IPC handle" in report.skipped["cuda-ipc"]
    assert "staged" in report.skipped["cuda-ipc"]
    with pytest.raises(Unavailable, match="no IPC handle"):
        join(prefill, demanding)


@both_ways
def test_a_send_while_the_producing_kernel_is_still_queued(here, there, way):
    prefill, decode = join(here(way), there(way))
    tickets = [make_ticket(prefill.endpoint.issuer, "r")]
    decode.call("expect", "r")
    decode.call("fetch", "fetched", tickets, [0, 2, 3, 7, 8])
    with Stall() as stall:
        prefill.compute("r", stream=stall.stream)
        prefill.write("r", stream=stall.stream)
        offer = prefill.endpoint.offer("r", SOURCE, TOKENS, ticket=tickets[0], stream=stall.stream)
        prefill.write("other stream", [15], 1)  # It waits for neither that stream nor the device.
        decode.call("expect", "other stream", [15], 1)
        decode.call("wait", "other stream")
        assert not decode.call("done", "r")
        assert not decode.call("done", "fetched")
    decode.call("wait", "r")
    decode.call("wait", "fetched")
    offer.wait(timeout=10)
    assert decode.call("holds", ("r", DESTINATION, TOKENS), ("r", [0, 2, 3, 7, 8], TOKENS))


@both_ways
def test_a_receive_comes_after_queued_work_on_its_blocks_and_a_cancel_does_not_wait(
    here, there, way
):
    prefill, decode = join(there(way), here(way))
    prefill.call("compute", "r")
    with Stall() as stall:
        decode.wipe(stall.stream)
        decode.expect("cancelled", [0], 1, stream=stall.stream)
        decode.expect("r", stream=stall.stream)
        prefill.call("write", "cancelled", [7], 1)
        prefill.call("write", "r")
        time.sleep(0.1)
        decode.cancel("cancelled")
        assert not decode.done("r")
    decode.wait("r")
    assert decode.has("r")


def test_a_write_that_ends_before_its_kernel_runs_fails_the_receive_at_once(here, there):
    prefill, decode = join(here(), there())
    with Stall() as stall:
        prefill.compute("r", stream=stall.stream)
        for request in ("late", "cancelled"):
            decode.call("expect", request)
        prefill.write("late", stream=stall.stream, timeout=0.01)
        for request in ("cancelled", "aborted"):
            prefill.write(request, stream=stall.stream)
        prefill.cancel("cancelled")
        prefill.abort("aborted")
        with pytest.raises(Timeout):
            prefill.wait("late")
        decode.call("expect", "aborted")
        for request in ("late", "cancelled", "aborted"):
            with pytest.raises(Aborted):
                decode.call("wait", request)
    eventually(lambda: "tensorferry-ready" not in {t.name for t in threading.enumerate()})
    hand_over(prefill, decode, "r")


def test_transfers_leave_a_capture_intact_and_refuse_to_be_part_of_it(here, there, gpu):
    prefill, decode = join(there(), here())
    prefill.call("compute", "r")
    decode.expect("r")
    with gpu.stream() as stream, capturing(stream):
        with pytest.raises(CudaError, match="outside the capture"):
            decode.expect("captured", stream=stream)
        prefill.call("write", "r")
        decode.wait("r")
    assert decode.has("r")


@both_ways
def test_nothing_is_written_after_a_cancel(here, there, gpu, way):
    prefill, decode = join(there(way, LARGE), here(way, LARGE))
    prefill.call("compute", "r", *WHOLE)
    for attempt, pause in enumerate([0, 0.0002, 0.001, 0.004, 0.016]):
        prefill.call("write", str(attempt), *WHOLE)
        decode.expect(str(attempt), *WHOLE)
        time.sleep(pause)
        decode.cancel(str(attempt))
        for mirror in decode.mirrors:
            gpu.memset(mirror.memory, 0xEE)
        with contextlib.suppress(Aborted):
            prefill.call("wait", str(attempt), 60)
        gpu.synchronize()
        assert decode.holds()


@both_ways
def test_a_killed_exporter_gives_the_result_or_peer_lost_and_the_gpu_still_works(here, there, way):
    prefill, decode = join(there(way, LARGE), here(way, LARGE))
    prefill.call("compute", "r", *WHOLE)
    for request in ("r", "unfinished"):
        decode.expect(request, *WHOLE)
    prefill.call("write", "unfinished", *WHOLE, layer=0)
    prefill.call("wait", "unfinished")
    prefill.call("write", "r", *WHOLE, layer=0)
    prefill.call("wait", "r")
    prefill.call("write", "r", *WHOLE)
    prefill.process.kill()
    with pytest.raises(PeerLost):
        decode.wait("unfinished")
    with contextlib.suppress(PeerLost):
        decode.wait("r")
        assert decode.holds(("r", *WHOLE))
    hand_over(*join(here(way, LARGE), decode), "next")


@pytest.mark.parametrize("ending", ["closes", "is killed"])
def test_an_exporter_keeps_its_memory_until_its_importer_goes(gpu, there, ending):
    def allocated():
        with contextlib.suppress(CudaError):
            return call("cuMemGetAddressRange", address)

    gc.collect()
    decode, violations = there(), machine.is_double() and count("freed while imported")
    with PagedCache.allocate(LAYOUT, 16, device="cuda") as cache, KVEndpoint(cache) as endpoint:
        address = cache.keys[0].address
        endpoint.connect(decode.call("addresses"))
        stop(decode)
    gc.collect()
    assert allocated()
    resume(decode) if ending == "closes" else decode.process.kill()
    eventually(lambda: (gc.collect(), not allocated())[1])
    if ending == "closes" and machine.is_double():
        assert count("freed while imported") == violations


@slow_on_the_double
@both_ways
def test_gpu_memory_stays_flat_over_a_hundred_rounds(gpu, there, way):
    layout = dataclasses.replace(LARGE, layers=1, block_size=LAYOUT.block_size)
    peer = there(way, layout)

    def rounds(numbers):
        for number in map(str, numbers):
            cache = PagedCache.allocate(layout, 128, device="cuda")  # 2 MiB
            with cache, KVEndpoint(cache, transport=way) as endpoint:
                peer.call("expect", number)
                link = endpoint.connect(peer.call("addresses"))
                link.write_cache(number, SOURCE, TOKENS).result(10)
                peer.call("wait", number)
                endpoint.fetch(peer.call("offer", number), DESTINATION, TOKENS).wait()

    rounds(range(3))
    gc.collect()
    before = machine.free_memory()
    rounds(range(3, 103))
    eventually(lambda: (gc.collect(), machine.free_memory() >= before - (8 << 20))[1])


def test_one_open_for_each_allocation_and_one_launch_for_each_transfer(double_gpu, spawn, closing):
    decode = spawn(GpuHost)
    decode.call("set_device", 1)
    decode.call("open", Spec(gpu=True, blocks=12))
    prefill = closing(Side(Spec(gpu=True)))
    assert hand_over(*join(prefill, decode), "r").transport == "cuda-ipc"
    calls = "cuIpcOpenMemHandle", "cuLaunchKernel", "cuCtxSynchronize"
    assert [decode.call("count", name) for name in calls] == [len(prefill.mirrors), 1, 0]


def test_a_handle_that_cannot_be_opened_is_staged(double_gpu, spawn, closing, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    decode = spawn(Side, Spec(gpu=True))
    report = hand_over(*join(closing(Side(Spec(gpu=True))), decode), "r")
    assert report.transport == "tcp"
    assert "cuIpcOpenMemHandle failed" in report.skipped["cuda-ipc"]


def test_an_allocated_cache_is_zeroed_and_works_within_one_process(gpu, here):
    cache = PagedCache.allocate(LAYOUT, 16, device="cuda:0")
    assert cache.keys[0].shape == (16, 4, 4, 8)
    assert not any(on_host(tensor).view("u2").any() for tensor in (*cache.keys, *cache.values))
    prefill, decode = here(), here()
    prefill.compute("r")
    with KVEndpoint(cache) as relay:
        report = relay.fetch(prefill.offer("r"), on_gpu(np.array(SOURCE)), TOKENS).wait()
        decode.fetch("r", [relay.offer("r", SOURCE, TOKENS).ticket])
        decode.wait("r")
    assert report.transport == "cuda-ipc"
    assert decode.has("r")


def test_unusable_caches_and_plans_are_refused(gpu):
    host = np.zeros((2, 4, 16, 4, 4, 8), "f2")
    mirror = Mirrored(host)
    keys, values = map(mirror.like, host)
    with pytest.raises(ValueError, match="not on GPU 0 and the host"):
        PagedCache(LAYOUT, keys, host[1])
    with pytest.raises(Unavailable, match="There is no GPU 99"):
        PagedCache.allocate(LAYOUT, 1, device="cuda:99")
    assert "overlap" in memory_of(PagedCache(LAYOUT, keys, keys)).unwritable
    interleaved = host.reshape(4, 16, 4, 4, 2, 8)
    halves = (mirror.like(interleaved[..., n, :]) for n in (0, 1))
    assert memory_of(PagedCache(LAYOUT, *halves)).unwritable is None
    regions, zero = memory_of(PagedCache(LAYOUT, keys, values)).regions, np.zeros(1, "i8")
    for region, offset in [(0, -1), (0, 1 << 40), (99, 0), (-1, 0)]:
        with pytest.raises(ValueError, match="region"):
            regions.resolve([Pieces(zero + region, zero + offset, zero, (), 8)])
    assert not regions.table[:, 1].any()  # No plan can lead the host into them.


def test_a_block_table_on_the_gpu_is_read_after_the_named_stream(gpu, here):
    prefill, decode = join(here(gpu=True), here(gpu=True))
    table = Mirrored(np.zeros(len(SOURCE), np.int64))
    prefill.compute("r")
    decode.expect("r")
    with Stall() as stall:
        (ids := table.host.view(np.int64))[:] = SOURCE
        table.push(stall.stream)
        threading.Timer(0.2, stall.resume).start()
        prefill.write("r", table.like(ids), stream=stall.stream)
    decode.wait("r")
    assert decode.has("r")
