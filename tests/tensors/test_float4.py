"""float4_e2m1fn_x2, and every other dtype of torch."""

import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch

from tensorferry import Queue, Store, TensorInfo, _native, frombuffer, load, save
from tensorferry.store.values import unpack
from tensorferry.tensors.codec import encode
from tensorferry.tensors.dtypes import DTYPES, FLOAT4, dtype_name
from tests.support import random_bits

FIXTURE = pathlib.Path(__file__).parent / "fixtures" / "float4.value"
TORCH_DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)


def float4(*shape):
    return torch.tensor(random_bits(shape, "u1")).view(torch.float4_e2m1fn_x2)


def facts(tensor):
    """Through bytes, since torch cannot copy every strided float4 tensor."""
    data = tensor.view(torch.uint8).numpy().tobytes()
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data


def all_facts(tensors):
    return {name: facts(tensor) for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def store():
    with Store(capacity="16MiB") as store:
        yield store


@pytest.mark.parametrize("mmap", [True, False])
def test_files_agree_with_the_library_in_both_directions(tmp_path, mmap):
    tensors = {"odd": float4(2, 3), "flat": float4(5), "none": float4(0, 4), "t": float4(4, 6).T}
    save(tensors, tmp_path / "ours")
    assert all_facts(safetensors.torch.load_file(tmp_path / "ours")) == all_facts(tensors)
    safetensors.torch.save_file({n: t.contiguous() for n, t in tensors.items()}, tmp_path / "lib")
    weights = load(tmp_path / "lib", framework="torch", mmap=mmap)
    assert all_facts(weights) == all_facts(tensors)
    assert weights.info("odd") == TensorInfo("float4_e2m1fn", (2, 6), 6)
    with pytest.raises(ValueError, match=r"tensor 'w': .*reshape\(1\)"):
        save({"w": float4()}, tmp_path / "ours")


def test_it_goes_through_the_store_a_queue_and_a_buffer(store):
    tensors = {"w": float4(300, 500).T, "scalar": float4()}
    store.mset(["all", "w"], [tensors, tensors["w"]])
    assert all_facts(store.get("all")) == all_facts(tensors)
    for out in (None, float4(500, 300), float4(500, 600)[:, ::2]):
        assert facts(store.get("w", out=out)) == facts(tensors["w"])
    with pytest.raises(ValueError, match=f"is uint8 .* but the value is {FLOAT4}"):
        store.get("w", out=torch.zeros(500, 300, dtype=torch.uint8))
    for framework in ("numpy", "jax"):
        with pytest.raises(TypeError, match=f"has no {FLOAT4}. Use framework='torch'"):
            store.get("w", framework=framework)
    with store.mcreate(["made"], [(3, torch.float4_e2m1fn_x2)], framework="torch") as [made]:
        made.copy_(float4(3))
    assert facts(store.get("made")) == facts(float4(3))
    rows = [float4(3), float4(2, 70)]
    with Queue(store, "float4", tasks=["t"]) as queue:
        queue.put({"x": rows})
        with queue.take("t", ["x"], size=2, timeout=10) as batch:
            assert list(map(facts, batch["x"])) == list(map(facts, rows))
    assert facts(frombuffer(b"\x21\x43", FLOAT4, framework="torch")) == (FLOAT4, (2,), b"\x21\x43")


def test_the_stored_form_does_not_change():
    data = FIXTURE.read_bytes()
    tensor = unpack(np.frombuffer(data, np.uint8), None, None)
    assert facts(tensor) == (FLOAT4, (2, 3), bytes([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA]))
    assert _native.join(encode(tensor).parts) == data


def test_other_ways_to_pack_a_dlpack_element_are_not_mistaken_for_ours():
    import jax.numpy as jnp

    with pytest.raises(TypeError, match="Unsupported dtype float4_e2m1fn"):
        encode(jnp.zeros(4, jnp.float4_e2m1fn))


@pytest.mark.filterwarnings("ignore::UserWarning")  # Experimental dtypes.
@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_torch_dtype_is_kept_or_refused_by_name(store, tmp_path, dtype):
    tensor, name = torch.ones(2, 16, dtype=torch.uint8).view(dtype), str(dtype)[len("torch.") :]
    if name not in DTYPES:
        with Queue(store, "dtypes", tasks=["t"]) as queue:
            for write in (
                lambda: store.set("k", tensor),
                lambda: save({"w": tensor}, tmp_path / "w"),
                lambda: queue.put({"x": [tensor, tensor]}),
            ):
                with pytest.raises(TypeError, match=rf"{dtype}\b"):
                    write()
        with pytest.raises(KeyError):  # The library has no more dtypes than we have.
            safetensors.torch.save({"w": tensor})
        return
    store.set("k", tensor)
    assert (dtype_name(dtype), facts(store.get("k"))) == (name, facts(tensor))
    if name != "complex128":
        save({"w": tensor}, tmp_path / "w")
        assert facts(safetensors.torch.load_file(tmp_path / "w")["w"]) == facts(tensor)
