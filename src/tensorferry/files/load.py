"""`load`: a checkpoint as a mapping of names to tensors."""

import contextlib
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import msgspec
import numpy as np

from tensorferry import arguments
from tensorferry._native import address_of
from tensorferry.capacity import reader_threads, require_memory
from tensorferry.cuda import copies
from tensorferry.cuda.driver import context_of
from tensorferry.cuda.memory import allocate
from tensorferry.errors import Corrupt
from tensorferry.files.checkpoint import Checkpoint, from_file
from tensorferry.files.folder import from_folder
from tensorferry.files.header import Header, TensorInfo, read_header, tensor_form
from tensorferry.files.mapping import PathLike, map_for_streaming, open_regular
from tensorferry.files.weights import Convert, Sources, Weights
from tensorferry.limits import naming_limits, submit
from tensorferry.tensors import accelerators
from tensorferry.tensors.aligned import aligned_copy, aligned_empty
from tensorferry.tensors.dtypes import Array, carrier, itemsize
from tensorferry.tensors.frameworks import converter
from tensorferry.tensors.survey import dense_strides
from tensorferry.transfer.boxes import Located, distance
from tensorferry.transfer.catalog import Catalog, Family, Move
from tensorferry.transfer.plan import Numbers

_READ_BYTES = 8 << 20


class _Stored(msgspec.Struct, gc=False):
    info: TensorInfo
    path: str
    memory: Array
    offset: int


class _Files:
    """The tensors of a checkpoint, each in one piece in a mapping or in memory."""

    def __init__(self, tensors: dict[str, _Stored]) -> None:
        self.names = tensors

    @property
    def catalog(self) -> Catalog:
        return self._families[0]

    def info(self, name: str) -> TensorInfo:
        return self.names[name].info

    def view(self, name: str) -> tuple[Array, str]:
        stored = self.names[name]
        dtype, shape = tensor_form(stored.info)
        array = np.ndarray(shape, carrier(dtype), stored.memory, stored.offset)
        return array if array.flags.aligned else aligned_copy(array), dtype

    def locate(self, moves: list[Move]) -> Sources:
        catalog, addresses = self._families
        found = []
        for move in moves:
            dtype, shape, [whole] = catalog.families[move.family]
            strides = dense_strides(shape, itemsize(dtype))
            offset = distance(whole, move.box, strides)
            found.append((move, Located(addresses[move.family][move.members], offset, strides)))
        return Sources(found, self)

    def fetch(self, moves: list[Move] | None) -> None:
        """The files are on this host."""

    def close(self) -> None:
        """The mappings end with their last views."""

    @functools.cached_property
    def _families(self) -> tuple[Catalog, list[Numbers]]:
        """With the address of each family's members."""
        alike: dict[TensorInfo, dict[str, int]] = {}
        for name, stored in self.names.items():
            alike.setdefault(stored.info, {})[name] = address_of(stored.memory) + stored.offset
        catalog = Catalog()
        for info, members in alike.items():
            dtype, shape = info.dtype, info.shape
            with contextlib.suppress(TypeError):  # No destination has its dtype.
                dtype, shape = tensor_form(info)
            family = Family(dtype, shape, [tuple(map(range, shape))])
            catalog.add(family, list(members), np.arange(len(members)))
        return catalog, [np.array(list(members.values()), np.int64) for members in alike.values()]


@naming_limits
def load(
    path: PathLike, *, framework: str = "numpy", device: object = None, mmap: bool = True
) -> Weights:
    """Open a safetensors file, or a sharded checkpoint by its folder or index file.

    Only headers are read, and writes to a tensor never reach the file. With `mmap=False`, every
    tensor is read now, in parallel. With a `device`, a tensor is copied there when it is looked up.
    """
    convert = _converter(framework, device)
    path = arguments.path("path", path)
    checkpoint = from_folder(path) if os.path.isdir(path) else from_file(path)
    tensors: dict[str, _Stored] = {}
    metadata: dict[str, str] = {}
    for shard in checkpoint.files:
        with open_regular(shard) as file:
            header = read_header(file)
            header = _own_tensors(header, shard, checkpoint)
            for name in header.tensors.keys() & tensors.keys():
                raise Corrupt(
                    f"Cannot open {path}: tensor {name!r} is a duplicate, in both "
                    f"{tensors[name].path} and {shard}. If they are two checkpoints, name one."
                )
            tensors |= (_map if mmap else _read)(file, header)
            metadata |= header.metadata
    for name, shard in checkpoint.promised.items():
        if name not in tensors:
            raise Corrupt(
                f"Cannot open {checkpoint.index_path}: tensor {name!r} is not in {shard}, as it "
                "says. The index and that file may be of different saves."
            )
    return Weights(path, _Files(tensors), metadata | checkpoint.metadata, convert)


def _own_tensors(header: Header, shard: str, checkpoint: Checkpoint) -> Header:
    """Without those that the index takes from another file."""
    place = checkpoint.promised.get
    own = {name: entry for name, entry in header.tensors.items() if place(name, shard) == shard}
    return header._replace(tensors=own)


def _converter(framework: str, device: object) -> Convert:
    on_host = converter(framework)
    if accelerators.is_host(device):
        return on_host
    if (gpu := copies.gpu_named(device, framework)) is not None:
        return functools.partial(_to_gpu, gpu, framework)
    accelerators.check_device(device, framework)
    return lambda array, dtype: accelerators.to_device(on_host(array, dtype), framework, device)


def _to_gpu(device: int, framework: str, array: Array, dtype: str) -> Any:
    there = allocate(context_of(device), array.nbytes).view(array.shape, dtype)
    copies.upload([(there, array)], after=())
    return copies.as_tensor(there, framework)


def _map(file: BinaryIO, header: Header) -> dict[str, _Stored]:
    memory = map_for_streaming(file, header.file_size)
    return {
        name: _Stored(info, file.name, memory, offset)
        for name, (info, offset) in header.tensors.items()
    }


def _read(file: BinaryIO, header: Header) -> dict[str, _Stored]:
    require_memory(header.file_size, f"to read {file.name} with mmap=False")

    def fill(part: Array, offset: int) -> None:
        while len(part):
            nbytes = os.preadv(file.fileno(), [part.data], offset)
            if not nbytes:
                raise Corrupt(f"Cannot open {file.name}: it was truncated while being read.")
            part, offset = part[nbytes:], offset + nbytes

    tensors, reads = {}, []
    with ThreadPoolExecutor(reader_threads()) as readers:
        for name, (info, offset) in header.tensors.items():
            memory = aligned_empty((info.nbytes,), np.dtype(np.uint8))
            tensors[name] = _Stored(info, file.name, memory, 0)
            for start in range(0, info.nbytes, _READ_BYTES):
                part = memory[start : start + _READ_BYTES]
                reads.append(submit(readers.submit, fill, part, offset + start))
    for read in reads:
        read.result()
    return tensors
