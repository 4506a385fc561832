"""`load`: a checkpoint as a mapping of names to tensors."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import msgspec
import numpy as np

from tensorferry import arguments
from tensorferry.capacity import reader_threads, require_memory
from tensorferry.cuda import copies
from tensorferry.cuda.driver import context_of
from tensorferry.cuda.memory import allocate
from tensorferry.errors import Corrupt, Missing
from tensorferry.files.checkpoint import Checkpoint, from_file
from tensorferry.files.folder import from_folder
from tensorferry.files.header import Header, TensorInfo, read_header, tensor_form
from tensorferry.files.mapping import PathLike, map_for_streaming, open_regular
from tensorferry.lifetime import Closing
from tensorferry.limits import naming_limits, submit
from tensorferry.tensors import accelerators
from tensorferry.tensors.aligned import aligned_copy, aligned_empty
from tensorferry.tensors.dtypes import Array, carrier
from tensorferry.tensors.frameworks import converter

_READ_BYTES = 8 << 20

_Convert = Callable[[Array, str], Any]


class _Stored(msgspec.Struct, gc=False):
    info: TensorInfo
    path: str
    memory: Array
    offset: int


class Weights(Closing, Mapping[str, Any]):
    """What `load` returns. A tensor is made when it is asked for, and outlives this mapping."""

    def __init__(
        self, path: str, tensors: dict[str, _Stored], metadata: dict[str, str], convert: _Convert
    ) -> None:
        self.metadata = metadata
        self._path = path
        self._tensors: dict[str, _Stored] | None = tensors
        self._convert = convert

    def info(self, name: str) -> TensorInfo:
        """A tensor's dtype, shape and size as its file gives them, without touching its bytes."""
        return self._stored(name).info

    def __getitem__(self, name: str) -> Any:
        stored = self._stored(name)
        try:
            dtype, shape = tensor_form(stored.info)
            array = np.ndarray(shape, carrier(dtype), stored.memory, stored.offset)
            return self._convert(array if array.flags.aligned else aligned_copy(array), dtype)
        except TypeError as error:
            raise TypeError(f"Cannot load tensor {name!r} of {stored.path}: {error}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._open()

    def __iter__(self) -> Iterator[str]:
        return iter(self._open())

    def __len__(self) -> int:
        return len(self._open())

    def __repr__(self) -> str:
        state = "closed" if self._tensors is None else f"{len(self)} tensors"
        return f"<Weights of {self._path!r}: {state}>"

    def close(self) -> None:
        self._tensors = None

    def _open(self) -> dict[str, _Stored]:
        if self._tensors is None:
            raise ValueError(f"The weights of {self._path} are closed.")
        return self._tensors

    def _stored(self, name: str) -> _Stored:
        stored = self._open().get(name)
        if stored is None:
            raise Missing(f"{self._path} has no tensor {name!r}.")
        return stored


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
    return Weights(path, tensors, metadata | checkpoint.metadata, convert)


def _own_tensors(header: Header, shard: str, checkpoint: Checkpoint) -> Header:
    """Without those that the index takes from another file."""
    place = checkpoint.promised.get
    own = {name: entry for name, entry in header.tensors.items() if place(name, shard) == shard}
    return header._replace(tensors=own)


def _converter(framework: str, device: object) -> _Convert:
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
