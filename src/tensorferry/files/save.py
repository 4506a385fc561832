"""`save`: tensors to a safetensors file."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from tensorferry import _native, arguments
from tensorferry.cuda import copies, staging
from tensorferry.files.atomic import replacing
from tensorferry.files.header import METADATA, TensorInfo, encode_header, file_info
from tensorferry.files.mapping import PathLike
from tensorferry.limits import naming_limits
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.bits import storable_bits
from tensorferry.tensors.device import DeviceArray, walk_over
from tensorferry.tensors.dtypes import Array

_CHUNK_BYTES = 4 << 20  # The most of a strided tensor that is copied at once.


@naming_limits
def save(
    tensors: Mapping[str, Any],
    path: PathLike,
    *,
    metadata: Mapping[str, str] | None = None,
    stream: object = None,
) -> None:
    """Write tensors of any framework, with any strides, as their values.

    Whatever happens, `path` is the old file or the new one, and on return the new one is on disk.
    GPU tensors are read after the work queued on `stream`, or on their framework's current one.
    """
    if not isinstance(tensors, Mapping) or not isinstance(metadata, Mapping | None):
        raise TypeError(
            "tensors and metadata must be mappings, as in save({'name': tensor}, path)."
        )
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata must map str to str, not {key!r} to {value!r}.")
    # Tensors are looked up again to be written, since a lazy mapping may make each one on demand.
    infos = {name: _look_up(tensors, name)[0] for name in tensors}
    # The format allows no padding. In this order, as many as can be are aligned for every use.
    infos = dict(sorted(infos.items(), key=lambda item: -math.gcd(item[1].nbytes, ALIGNMENT)))
    header = encode_header(infos, metadata or {})
    with replacing(arguments.path("path", path)) as file:
        # A full disk shows now, and the writes that follow need not find room page by page.
        os.posix_fallocate(file.fileno(), 0, len(header) + sum(i.nbytes for i in infos.values()))
        _append(file, np.frombuffer(header, np.uint8))
        for name, declared in infos.items():
            info, array = _look_up(tensors, name)
            if info != declared:
                raise ValueError(f"Tensor {name!r} changed its shape or dtype during the save.")
            if isinstance(array, DeviceArray):
                copies.marks([array], stream)[0].synchronize()
                staging.download(array.device, walk_over([array]), lambda c, _: _append(file, c))
            else:
                for chunk in _contiguous_chunks(array):
                    _append(file, chunk.reshape(-1).view(np.uint8))


def _append(file: BinaryIO, data: Array) -> None:
    end = file.seek(len(data), os.SEEK_CUR)
    _native.write_file(file.fileno(), end - len(data), _native.Walk.over([data]))


def _look_up(tensors: Mapping[str, Any], name: str) -> tuple[TensorInfo, Array | DeviceArray]:
    if not isinstance(name, str):
        raise TypeError(f"A tensor's name must be a str, not {name!r}.")
    try:
        array, dtype = storable_bits(tensors[name])
        if name == METADATA:
            raise ValueError("the format keeps that name for itself.")
        return file_info(dtype, array.shape, array.nbytes), array
    except (TypeError, ValueError) as error:
        raise arguments.refusal(f"Cannot save tensor {name!r}", error) from None


def _contiguous_chunks(array: Array) -> Iterator[Array]:
    if array.flags.c_contiguous or array.nbytes <= _CHUNK_BYTES:
        yield np.ascontiguousarray(array)
    elif len(array) == 1:
        yield from _contiguous_chunks(array[0])
    else:
        step = max(1, _CHUNK_BYTES // (array.nbytes // len(array)))
        for start in range(0, len(array), step):
            yield from _contiguous_chunks(array[start : start + step])
