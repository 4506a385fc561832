"""The store, PrefixCache and files, with tensors on a GPU."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

from tensorferry import KVBuffer, PrefixCache, Queue, Store, cuda, load, save
from tensorferry.tensors.dtypes import DTYPES
from tests.cuda import machine
from tests.cuda.machine import Mirrored, Stall, on_gpu, read
from tests.handoff.sides import DESTINATION, LARGE, SOURCE, Side, Spec
from tests.support import facts, random_bits
from tests.tensors.test_frameworks import sample

VIEWS = {
    "transposed": lambda a: a.transpose(2, 0, 1),
    "sliced": lambda a: a[1:, ::3, 5:],
    "reversed": lambda a: a[::-1],
    "0-d": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:0],
}


@pytest.fixture(params=["shm", "tcp"])
def store(request, gpu, closing):
    return closing(Store(capacity="128MiB", transport=request.param))


class Client:
    def __init__(self, address):
        self.store = Store(address)

    def relay(self, key, shape, dtype):
        """Through a GPU of this process."""
        tensor = on_gpu(np.zeros(shape, dtype))
        self.store.get(key, out=tensor)
        self.store.set("relayed", tensor)


def test_every_dtype_and_view_goes_in_and_comes_out(store):
    block = random_bits((30, 40, 50), "i4")
    mirror = Mirrored(block)
    arrays = {name: sample(name) for name in DTYPES}
    tensors = {name: on_gpu(array) for name, array in arrays.items()}
    arrays |= {name: view(block) for name, view in VIEWS.items()}
    tensors |= {name: mirror.like(arrays[name]) for name in VIEWS}
    store.mset([*tensors, "all"], [*tensors.values(), {"host": block[::2], "n": 1} | tensors])
    together = store.get("all")
    assert (together["n"], facts(together["host"])) == (1, facts(block[::2]))
    for name, array in arrays.items():
        assert facts(store.get(name)) == facts(together[name]) == facts(array), name
    for name, view in VIEWS.items():
        target, expected = Mirrored(blank := np.zeros_like(block)), np.zeros_like(block)
        out = target.like(view(blank))
        assert store.get(name, out=out) is out
        view(expected)[...] = arrays[name]
        assert target.pull().tobytes() == expected.tobytes(), name


def test_a_value_of_several_chunks_passes_between_processes(store, spawn):
    value = random_bits((5001, 1001), "f4")
    store.set("k", on_gpu(value))
    spawn(Client, store.address).call("relay", "k", value.shape, "f4")
    assert facts(store.get("relayed")) == facts(value)


def test_out_is_checked_whole_before_any_of_it_is_written(store):
    store.set("k", [np.ones(4, "f4"), np.ones(4, "f4")])
    first = on_gpu(np.zeros(4, "f4"))
    mirror = Mirrored(host := np.zeros(4, "f4"))
    for last, cause in [
        (on_gpu(np.zeros(5, "f4")), "shape"),
        (on_gpu(np.zeros(4, "i4")), "int32"),
        (mirror.like(np.broadcast_to(host[:1], 4)), "overlap"),
    ]:
        with pytest.raises(ValueError, match=cause):
            store.get("k", out=[first, last])
    assert read(first) == bytes(16)
    store.get("k", out=[first, host])
    assert read(first) == host.tobytes() == np.ones(4, "f4").tobytes()


@pytest.mark.parametrize("nbytes", [64, 1 << 20])
def test_calls_follow_queued_work_and_leave_a_loop_running(store, gpu, nbytes):
    source, out = (on_gpu(np.zeros(nbytes, "u1")) for _ in range(2))
    store.set("ones", np.ones(nbytes, "u1"))

    async def main(stall):
        calls = asyncio.gather(
            store.aio.set("k", source, stream=stall.stream),
            store.aio.get("ones", out=out, stream=stall.stream),
        )
        await asyncio.sleep(0.05)
        assert not calls.done()
        stall.resume()
        await asyncio.wait_for(calls, 30)

    with Stall() as stall:
        for tensor in (source, out):
            gpu.memset(tensor, 7, stream=stall.stream)
        asyncio.run(main(stall))
    assert (store.get("k") == 7).all()
    assert read(out) == bytes([1]) * nbytes


def test_threads_share_the_gpu_and_its_memory_stays_flat(store):
    def rounds(seed):
        data = random_bits((1 << 16,), "u1", seed)
        tensor, out = on_gpu(data), on_gpu(np.zeros_like(data))
        for _ in range(25):
            store.set(str(seed), tensor)
            store.get(str(seed), out=out)
        return read(out) == data.tobytes()

    before = machine.free_memory()
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(rounds, range(4), timeout=100))
    assert machine.free_memory() >= before - (8 << 20)


def test_a_kv_buffer_takes_gpu_tensors(store):
    tokens, key = np.arange(5), random_bits((2, 5, 2, 8), "f2")
    buffer = KVBuffer(store)
    buffer.insert(on_gpu(tokens), on_gpu(tokens > 0), on_gpu(key), on_gpu(key), None, "r")
    got, _, _, roi = buffer.drop_select(tokens, None, "r")
    assert (facts(got), roi.tolist()) == (facts(key), [False, True, True, True, True])


def test_a_queue_takes_gpu_tensors(store):
    rows = [random_bits((n,), "f4", n) for n in (3, 50_000)]
    queue = Queue(store, "train", tasks=["update"])
    queue.put({"x": list(map(on_gpu, rows))})
    with queue.take("update", ["x"], size=2, timeout=10) as batch:
        assert list(map(facts, batch["x"])) == list(map(facts, rows))


@pytest.mark.parametrize(("saver", "loader"), [(True, True), (True, False), (False, True)])
def test_prefixes_pass_between_gpu_and_host_caches(store, closing, saver, loader):
    first = closing(Side(Spec(layout=LARGE, gpu=saver)))
    second = closing(Side(Spec(layout=LARGE, gpu=loader, order=(0, 1, 2, 3))))
    source, destination = [*SOURCE, 1, 4, 5, 6, 8], [*DESTINATION, 0, 2, 3, 7, 8]
    tokens = np.arange(10 * LARGE.block_size)
    first.compute("r", source, len(tokens))
    assert PrefixCache(store, first.endpoint.cache, model="m").save(tokens, source) == len(tokens)
    prefixes = PrefixCache(store, second.endpoint.cache, model="m")
    assert prefixes.load(on_gpu(tokens), destination, start=70) == len(tokens)
    assert second.holds(("r", destination, len(tokens), 70))


def test_saving_while_the_kernel_is_still_queued_saves_the_final_bytes(store, closing, tmp_path):
    first, second = (closing(Side(Spec(gpu=True))) for _ in range(2))
    saver, loader = (PrefixCache(store, side.endpoint.cache, model="m") for side in (first, second))
    memory = first.mirrors[0].memory
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        with Stall() as stall:
            first.compute("r", stream=stall.stream)
            saves = [
                threads.submit(saver.save, range(16), SOURCE, stream=stall.stream),
                threads.submit(save, {"keys": memory}, tmp_path / "f", stream=stall.stream),
            ]
            assert not concurrent.futures.wait(saves, 0.05).done
        assert [each.result(30) for each in saves] == [16, None]
        with Stall() as stall:
            second.wipe(stall.stream)
            loading = threads.submit(loader.load, range(16), DESTINATION, stream=stall.stream)
            assert not concurrent.futures.wait([loading], 0.05).done
        assert loading.result(30) == 16
    assert second.holds(("r", DESTINATION, 16))
    assert load(tmp_path / "f")["keys"].tobytes() == read(memory)


@pytest.mark.parametrize("mmap", [True, False])
def test_files_are_saved_from_and_loaded_to_a_gpu(gpu, tmp_path, mmap):
    block = random_bits((30, 400, 200), "i4")
    mirror = Mirrored(block)
    arrays = {name: view(block) for name, view in VIEWS.items()} | {"b": sample("bfloat16")}
    tensors = {name: mirror.like(arrays[name]) for name in VIEWS} | {"b": on_gpu(arrays["b"])}
    save(tensors, tmp_path / "w")
    with load(tmp_path / "w", device="cuda", mmap=mmap) as weights:
        loaded = dict(weights)
    for name, array in arrays.items():
        tensor = loaded[name]
        assert isinstance(tensor, cuda.Buffer)
        assert (tensor.dtype, tensor.shape, read(tensor)) == facts(array), name
