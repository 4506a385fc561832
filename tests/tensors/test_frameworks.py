import gc
import importlib
import weakref

import numpy as np
import pytest

from tensorferry import Unavailable, _native
from tensorferry.queue.packs import pack
from tensorferry.tensors.aligned import aligned_empty
from tensorferry.tensors.bits import to_numpy
from tensorferry.tensors.codec import encode
from tensorferry.tensors.dtypes import DTYPES, FLOAT4, carrier, dtype_name, itemsize, numpy_dtype
from tensorferry.tensors.frameworks import from_numpy
from tests.support import FRAMEWORKS, eventually, facts, pointer, random_bits

RARE_FLOAT8 = {"float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"}
LACKS = {
    "numpy": {FLOAT4},
    "jax": {FLOAT4},
    "torch": RARE_FLOAT8,
    "paddle": {FLOAT4, *RARE_FLOAT8}
    | {"uint16", "uint32", "uint64", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"},
}
SHAPED = {
    "transposed": lambda a: a.transpose(2, 0, 1),
    "fortran": np.asfortranarray,
    "sliced": lambda a: a[1:, ::2, 1:3],
    "reversed": lambda a: a[::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], (2, *a[0].shape)),
    "reversed, of one row": lambda a: a[:1][::-1],
    "0-d": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:0],
    "misaligned": lambda a: a.reshape(-1).view(np.uint8)[1:-3].view(a.dtype),
}


def sample(name="float32", shape=(3, 4, 5)):
    """numpy has no float4, so for that it is the bytes."""
    array = aligned_empty(shape, carrier(name) if name == FLOAT4 else numpy_dtype(name))
    array[...] = random_bits(shape, array.dtype)
    return array


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", [name for name in DTYPES if name != FLOAT4])
def test_every_dtype_crosses_both_ways_without_a_copy(name, framework):
    array = sample(name)
    assert array.itemsize == itemsize(name)
    if name in LACKS[framework]:
        with pytest.raises(TypeError, match=name):
            from_numpy(array, framework)
        return
    tensor = from_numpy(array, framework)
    back = to_numpy(tensor)
    assert facts(tensor) == facts(back) == facts(array)
    assert pointer(tensor) == pointer(back) == pointer(array)
    assert dtype_name(tensor.dtype) == name


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("shaped", SHAPED)
def test_any_strides_keep_their_values(shaped, framework):
    array = SHAPED[shaped](sample("int32"))
    tensor = from_numpy(array, framework)
    assert facts(tensor) == facts(to_numpy(tensor)) == facts(array)


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_frameworks_own_strided_tensor_with_gradients_is_viewed(framework):
    module = importlib.import_module(framework)
    tensor = module.arange(24, dtype=module.float32).reshape([4, 6])
    tensor.requires_grad = True
    view = to_numpy(tensor.T[1:5:2])
    assert view.tolist() == np.arange(24).reshape(4, 6).T[1:5:2].tolist()
    view[0, 0] = -1
    assert tensor[0, 1].item() == -1


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_tensors_of_one_address_each_keep_their_own_owner(framework):
    memory = sample().tobytes()
    shared = aligned_empty((len(memory),), np.dtype(np.uint8))
    owners = [np.frombuffer(shared.data, np.float32) for _ in range(2)]
    alive = [weakref.ref(owner) for owner in owners]
    first, second = (from_numpy(owner, framework) for owner in owners)
    del owners, first
    eventually(lambda: (gc.collect(), alive[0]() is None)[1])
    assert alive[1]() is not None
    del second
    eventually(lambda: (gc.collect(), alive[1]() is None)[1])


def test_a_view_outlives_its_tensor():
    import torch

    view = to_numpy(torch.full((1 << 20,), 7.0))
    gc.collect()
    torch.zeros(1 << 20)
    assert (view == 7).all()


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_read_only_memory_is_never_written_in_place(framework):
    data = bytes(16)
    tensor = from_numpy(np.frombuffer(data, np.float32), framework)
    tensor[0] = 1
    assert data == bytes(16)


def test_dtype_objects_of_every_framework_are_understood():
    import jax.numpy as jnp
    import ml_dtypes
    import paddle
    import torch

    spellings = ["bfloat16", ml_dtypes.bfloat16, jnp.bfloat16, torch.bfloat16, paddle.bfloat16]
    assert set(map(dtype_name, spellings)) == {"bfloat16"}


@pytest.mark.parametrize("dtype", ["float7", np.dtype(">f4"), np.dtype(object), np.dtype("U3")])
def test_unsupported_dtype_is_refused(dtype):
    with pytest.raises(ValueError, match="Unsupported dtype"):
        dtype_name(dtype)


def test_what_cannot_be_viewed_is_refused():
    import torch

    class OnRocm:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 10, 0

    with pytest.raises(TypeError, match="not list"):
        to_numpy([1, 2])
    with pytest.raises(ValueError, match="resolve_conj"):
        to_numpy(torch.ones(2, dtype=torch.complex64).conj().imag)
    with pytest.raises(Unavailable, match="accelerator"):
        to_numpy(OnRocm())
    with pytest.raises(ValueError, match="Unknown framework 'os'"):
        from_numpy(sample(), "os")


@pytest.mark.filterwarnings("ignore::UserWarning")  # Prototype and deprecated kinds of tensor.
@pytest.mark.parametrize("by_capsule", [False, True], ids=["exchange API", "older torch"])
def test_only_plain_values_in_host_memory_are_imported_quickly(by_capsule):
    import torch

    exporter = torch.to_dlpack if by_capsule else torch.Tensor.__dlpack_c_exchange_api__
    grid = torch.arange(12.0, requires_grad=True).reshape(3, 4)
    for plain in (grid, grid.T[1:], grid[0, 1], grid[:0], grid[0].expand(2, 4), grid.bfloat16()):
        found = _native.import_torch(exporter, plain)
        assert (found.shape, found.contiguous) == (plain.shape, plain.is_contiguous())
        expected = plain.detach().contiguous().reshape(-1).view(torch.uint8)
        assert _native.join([found]) == bytes(expected.tolist())
    for other in (
        torch.tensor([1j]).conj(),
        torch.tensor([1j]).conj().imag,
        torch.ones(2, device="meta"),
        torch.ones(2).to_sparse(),
        torch.ones(2, 2).to_sparse_csr(),
        torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    ):
        assert _native.import_torch(exporter, other) is None


@pytest.mark.parametrize("kind", ["tensor", "parameter", "subclass"])
@pytest.mark.parametrize("how", ["data", "set_"])
def test_a_view_keeps_the_memory_that_its_tensor_gives_up(kind, how):
    import torch

    class Subclass(torch.Tensor):
        pass

    tensor = torch.full((1 << 20,), 7.0)
    if kind == "subclass":
        tensor = torch.Tensor._make_subclass(Subclass, tensor)  # Not a view, which has a base.
    if kind == "parameter":
        tensor = torch.nn.Parameter(tensor)
    view, storage = to_numpy(tensor), weakref.ref(tensor.untyped_storage())
    with torch.no_grad():
        if how == "data":
            tensor.data = torch.zeros(1)
        else:
            tensor.set_(torch.zeros(1))
    assert storage() is not None
    assert (view == 7).all()
    del view
    assert storage() is None


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("subclass", [False, True])
def test_a_tensor_whose_storage_was_freed_is_refused(start, subclass):
    import torch

    class Subclass(torch.Tensor):
        pass

    tensor = torch.ones(4096).as_subclass(Subclass if subclass else torch.Tensor)[start:]
    tensor.untyped_storage().resize_(0)  # As FSDP does.
    for use in (to_numpy, encode, lambda row: pack("field", [row, row])):
        with pytest.raises(TypeError, match="no memory"):
            use(tensor)
