"""GPU memory over RDMA, on the double of CUDA's driver. No NIC can register the double's memory."""

import errno
import os
import re
from types import SimpleNamespace

import pytest

from tensorferry import KVLayout, Unavailable
from tensorferry.cuda.driver import Driver, context_of
from tensorferry.cuda.memory import allocate
from tensorferry.transfer.rdma import gpu, registry
from tensorferry.transfer.regions import Region
from tests.cuda import machine
from tests.handoff.sides import hand_over, join
from tests.rdma.conftest import packets

in_the_guest = pytest.mark.parametrize(
    "transport", [pytest.param("rdma", marks=[pytest.mark.rdma, pytest.mark.slow])], indirect=True
)


@in_the_guest
@pytest.mark.timeout(900)
@pytest.mark.parametrize("on_gpu", [(True, True), (True, False), (False, True)])
def test_gpu_memory_is_staged_at_either_end(double_gpu, here, transport, on_gpu):
    layout, table = KVLayout(5, 1, 4096, 16, "int32"), [3, 0, 2, 1]  # 10 MiB: two windows.
    prefill, decode = (
        here(transport, layout, blocks=4, gpu=each, endpoint={"nics": [nic]})
        for each, nic in zip(on_gpu, ("rxe0", "rxe1"), strict=True)
    )
    join(prefill, decode)
    prefill.compute("r", table, 64)
    before = packets("rxe0")
    decode.expect("r", table[::-1], 64)
    prefill.write("r", table, 64)
    [report] = decode.wait("r", 120)
    assert decode.holds(("r", table[::-1], 64))
    assert packets("rxe0") - before >= report.nbytes / 4096
    assert "staged" in report.skipped["cuda-ipc"]


@in_the_guest
@pytest.mark.timeout(900)
def test_where_gpudirect_fails_the_report_says_so(double_gpu, here, transport, monkeypatch):
    monkeypatch.setenv(gpu.DIRECT, "1")
    report = hand_over(*join(here(transport, gpu=True), here(transport, gpu=True)), "r")
    for side in ("", "the source's "):
        reason = report.skipped[f"rdma on {side}GPUDirect"]
        assert re.search("DMA-BUF: ibv_reg_dmabuf_mr.*; nvidia-peermem: ibv_reg_mr", reason)


class GpuDirectNic:
    """A double of the verbs module, for a NIC that registers GPU memory in the `ways` given."""

    def __init__(self, *ways):
        self.ways, self.tried = ways, []
        self.Device, self.Registration = str, self._register

    def _register(self, device, address, nbytes, exposed, on_gpu, fd, relaxed):
        self.tried.append("peermem" if fd < 0 else "dmabuf")
        assert on_gpu
        assert fd < 0 or "dmabuf" in os.readlink(f"/proc/self/fd/{fd}")
        if self.tried[-1] not in self.ways:
            raise OSError(errno.EFAULT, f"no {self.tried[-1]}")
        return SimpleNamespace(key=7)

    def register(self, device, monkeypatch):
        monkeypatch.setattr(registry, "verbs", lambda: self)
        memory = allocate(context_of(device), 8192)
        regions = [Region(memory.address + 9, 5000, None, memory, device)]
        keys = registry.Registry().keys(
            SimpleNamespace(name="nic", relaxed_ordering=True), regions, exposed=True, keep=False
        )
        assert keys.table.tolist() == [[memory.address + 9, 5000, 7]]


@pytest.mark.parametrize(
    ("device", "ways", "tried"),
    [
        (0, ["dmabuf", "peermem"], ["dmabuf"]),
        (0, ["peermem"], ["dmabuf", "peermem"]),
        (1, ["dmabuf", "peermem"], ["peermem"]),  # The double's second GPU has no DMA-BUF.
    ],
)
def test_dmabuf_comes_before_peer_memory(double_gpu, monkeypatch, device, ways, tried):
    nic, before = GpuDirectNic(*ways), machine.count("cuMemGetHandleForAddressRange")
    nic.register(device, monkeypatch)
    assert nic.tried == tried
    assert machine.count("cuMemGetHandleForAddressRange") - before == tried.count("dmabuf")


def test_memory_that_the_driver_will_not_export_goes_by_peer_memory(double_gpu, monkeypatch):
    monkeypatch.setattr(gpu, "has_dmabuf", lambda device: True)
    nic = GpuDirectNic("dmabuf", "peermem")
    nic.register(1, monkeypatch)
    assert nic.tried == ["peermem"]


@pytest.mark.parametrize(("device", "reason"), [(0, "no dmabuf"), (1, "the GPU .* lacks it")])
def test_a_failed_registration_gives_both_reasons(double_gpu, monkeypatch, device, reason):
    with pytest.raises(OSError, match=f"DMA-BUF: {reason}; nvidia-peermem: no peermem"):
        GpuDirectNic().register(device, monkeypatch)


@pytest.mark.parametrize(
    ("setting", "flushes"), [("", [False, True]), ("0", [False] * 2), ("1", [True] * 2)]
)
def test_the_flush_follows_the_gpu_unless_it_is_set(double_gpu, monkeypatch, setting, flushes):
    monkeypatch.setenv(gpu.FLUSH, setting)
    assert [gpu.needs_flush(device) for device in (0, 1)] == flushes  # The double's are 9 and 8.


@pytest.mark.parametrize("capability", [70, 75, 89, 90, 100])
def test_the_flush_is_on_below_compute_capability_9(double_gpu, monkeypatch, capability):
    monkeypatch.setattr(Driver, "capability", lambda self, device: capability)
    assert gpu.needs_flush(0) == (capability in (70, 75, 89))


def test_the_calls_for_gpudirect_fit_the_bindings(double_gpu, monkeypatch):
    before, memory = machine.count("cuFlushGPUDirectRDMAWrites"), double_gpu.malloc(8192)
    gpu.flush(0)
    assert machine.count("cuFlushGPUDirectRDMAWrites") == before + 1
    assert gpu.pci_address(1) == "0000:1B:00.0"
    with gpu.dmabuf(0, memory.address + 9, 5000) as (address, nbytes, fd):
        assert (address, nbytes) == (memory.address, 8192)
    assert not os.path.exists(f"/proc/self/fd/{fd}")
    assert not gpu.is_wanted()
    monkeypatch.setenv(gpu.DIRECT, "maybe")
    with pytest.raises(Unavailable, match="must be 1 or 0"):
        gpu.is_wanted()
