"""The safetensors format: an 8-byte length, a JSON header, then every tensor's bytes, gap-free."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, BinaryIO, NamedTuple

import msgspec

from tensorferry.errors import Corrupt
from tensorferry.files.mapping import file_size
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.dtypes import DTYPES, FLOAT4

MAX_HEADER = 100_000_000
METADATA = "__metadata__"

_NAMES = {
    "BOOL": "bool",
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_F4 = "float4_e2m1fn"
CODES = {name: code for code, name in _NAMES.items()} | {_F4: "F4"}
# Code: name and bits. A shape counts values, also where several share a byte.
_TYPES = {code: (name, DTYPES[name][1]) for code, name in _NAMES.items()} | {
    "F4": (_F4, 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
}

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Declared(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[_Count, _Count]


class TensorInfo(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


class Header(NamedTuple):
    tensors: dict[str, tuple[TensorInfo, int]]  # With each one's offset in the file, in that order.
    metadata: dict[str, str]
    file_size: int


def file_info(dtype: str, shape: tuple[int, ...], nbytes: int) -> TensorInfo:
    """How a file describes a tensor. It counts float4 values along the last axis, and not pairs."""
    if dtype == FLOAT4:
        if not shape:
            raise ValueError(f"safetensors needs an axis for {dtype}. Use .reshape(1).")
        return TensorInfo(_F4, (*shape[:-1], 2 * shape[-1]), nbytes)
    if dtype not in CODES:
        raise ValueError(f"safetensors has no {dtype}.")
    return TensorInfo(dtype, shape, nbytes)


def tensor_form(info: TensorInfo) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape of the tensor that a file describes: the inverse of `file_info`."""
    if info.dtype in DTYPES:
        return info.dtype, info.shape
    if info.dtype != _F4:
        raise TypeError(f"{info.dtype} is packed into parts of a byte, which no view can show.")
    pairs, odd = divmod(info.shape[-1], 2)
    if odd:
        raise TypeError(f"{_F4} is packed in pairs, but the last axis of {info.shape} is odd.")
    return FLOAT4, (*info.shape[:-1], pairs)


def read_header(file: BinaryIO) -> Header:
    """Checks everything that could make a tensor's bytes wrong or out of reach."""
    total, start = file_size(file), file.read(64)
    refuse_other_formats(file.name, start)
    try:
        length = int.from_bytes(start[:8], "little")
        if total < 8:
            raise Corrupt(f"it is truncated: {total} bytes cannot hold a safetensors header")
        if length > MAX_HEADER:
            raise Corrupt(
                f"its header claims {length:,} bytes, over the limit of 100 MB, so it is damaged "
                "or is not a safetensors file"
            )
        if 8 + length > total:
            raise Corrupt(f"it is truncated: {total:,} bytes, with a header of {length:,}")
        file.seek(8)
        return _check(parse_object(file.read(length), "utf-8"), 8 + length, total)
    except Corrupt as error:
        raise Corrupt(f"Cannot open {file.name}: {error}.") from None


def refuse_other_formats(path: str, start: bytes) -> None:
    """Names the files that are often found where a checkpoint should be."""
    if int.from_bytes(start[:8], "little") <= MAX_HEADER:
        return  # A header's length may begin with any bytes.
    if start.startswith(b"version https://git-lfs"):
        what = "a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`"
    elif re.match(b"PK\3\4|\x80[\2-\5]", start):
        what = (
            "a pickle checkpoint or zip archive, as torch.save writes. Loading one can run code, "
            "so convert it to safetensors"
        )
    elif start.startswith(b"GGUF"):
        what = "a GGUF file, not safetensors"
    elif re.match(rb"\s*<(!doctype|html|\?xml)", start, re.IGNORECASE):
        what = "a web page, as a download that failed can leave"
    else:
        return
    raise Corrupt(f"Cannot open {path}: it is {what}.")


def parse_object(data: bytes, encoding: str) -> dict[str, Any]:
    """A JSON object in which no name is repeated."""
    try:
        parsed = json.loads(data.decode(encoding), object_pairs_hook=_unique)
    except Corrupt:
        raise
    except (ValueError, RecursionError) as error:
        raise Corrupt(f"its JSON is not valid ({error})") from None
    if not isinstance(parsed, dict):
        raise Corrupt("its JSON is not an object")
    return parsed


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise Corrupt(f"it has the duplicate name {name!r}")
    return found


def _check(declared: dict[str, Any], position: int, total: int) -> Header:
    try:
        metadata = msgspec.convert(declared.pop(METADATA, None), dict[str, str] | None)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Corrupt(f"its metadata is not text by name ({error})") from None
    entries = sorted(map(_entry, declared, declared.values()))
    tensors: dict[str, tuple[TensorInfo, int]] = {}
    data = position
    for begin, end, name, info in entries:
        if data + end > total:
            raise Corrupt(
                f"tensor {name!r} is out of range: it ends at byte {data + end:,} of {total:,}, "
                "so the file may be truncated"
            )
        if data + begin < position:
            raise Corrupt(f"tensor {name!r} overlaps {_last(tensors)}")
        if data + begin > position:
            raise Corrupt(f"there is a gap between {_last(tensors)} and tensor {name!r}")
        tensors[name] = info, position
        position = data + end
    if position < total:
        raise Corrupt(f"there is a gap of {total - position:,} bytes after {_last(tensors)}")
    return Header(tensors, metadata or {}, total)


def _last(tensors: Mapping[str, object]) -> str:
    return f"tensor {list(tensors)[-1]!r}" if tensors else "the header"


def _entry(name: str, entry: object) -> tuple[int, int, str, TensorInfo]:
    try:
        declared = msgspec.convert(entry, _Declared)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Corrupt(f"tensor {name!r} is malformed ({error})") from None
    if declared.dtype not in _TYPES:
        raise Corrupt(f"tensor {name!r} has the unknown dtype {declared.dtype[:40]!r}")
    dtype, bits = _TYPES[declared.dtype]
    shape, (begin, end) = declared.shape, declared.data_offsets
    elements = math.prod(shape)
    if ((elements or math.prod(filter(None, shape))) * bits | begin | end) >> 63:
        raise Corrupt(f"the size of tensor {name!r} overflows")
    if elements * bits != (end - begin) * 8:
        raise Corrupt(
            f"tensor {name!r} is {dtype} of shape {shape}, which does not match its offsets "
            f"[{begin}, {end}]"
        )
    return begin, end, name, TensorInfo(dtype, shape, end - begin)


def encode_header(tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> bytes:
    """For tensors that follow in this order. It is padded so that their bytes start aligned."""
    declared: dict[str, object] = {METADATA: dict(metadata)} if metadata else {}
    position = 0
    for name, info in tensors.items():
        declared[name] = _Declared(
            CODES[info.dtype], info.shape, (position, position + info.nbytes)
        )
        position += info.nbytes
    text = msgspec.json.encode(declared)
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > MAX_HEADER:
        raise ValueError(f"The names and metadata take {len(text):,} bytes; the limit is 100 MB.")
    return len(text).to_bytes(8, "little") + text
