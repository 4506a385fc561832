"""GPU memory over RDMA, on the double of CUDA's driver. No NIC can register the double's memory."""

import pytest

from tensorferry import CudaError, KVLayout, Unavailable
from tensorferry.transfer.rdma import gpu
from tests.cuda import machine
from tests.kv.sides import hand_over, join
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
        assert "NOT_SUPPORTED" in report.skipped[f"rdma on {side}GPUDirect"]


@pytest.mark.parametrize(
    ("setting", "flushes"), [("", [False, True]), ("0", [False] * 2), ("1", [True] * 2)]
)
def test_the_flush_is_on_for_compute_capability_8(double_gpu, monkeypatch, setting, flushes):
    monkeypatch.setenv(gpu.FLUSH, setting)
    assert [gpu.needs_flush(device) for device in (0, 1)] == flushes  # The double's are 9 and 8.


def test_the_calls_for_gpudirect_fit_the_bindings(double_gpu, monkeypatch):
    before, memory = machine.count("cuFlushGPUDirectRDMAWrites"), double_gpu.malloc(8192)
    gpu.flush(0)
    assert machine.count("cuFlushGPUDirectRDMAWrites") == before + 1
    assert gpu.pci_address(1) == "0000:1B:00.0"
    with pytest.raises(CudaError, match="NOT_SUPPORTED"), gpu.dmabuf(0, memory.address + 9, 5000):
        pass
    assert not gpu.is_wanted()
    monkeypatch.setenv(gpu.DIRECT, "maybe")
    with pytest.raises(Unavailable, match="must be 1 or 0"):
        gpu.is_wanted()
