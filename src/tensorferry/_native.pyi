"""The C++ part. Calls that move bytes release the GIL, and raise OSError for a failed syscall."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Numbers = NDArray[np.int64]
_T = TypeVar("_T")

HUGE_PAGE: int
MAP_NORESERVE: int
ENTRY_BYTES: int
FIRST_SLOTS: int

class Walk:
    """One side of a plan, resolved to addresses. It does not keep that memory alive."""

    def __init__(
        self,
        regions: _Numbers,
        pieces: Sequence[tuple[_Numbers, _Numbers, _Numbers, Sequence[tuple[int, int]], int]],
        /,
    ) -> None:
        """`regions` has rows of (address, size). ValueError if a piece lies outside its own."""
    @staticmethod
    def over(buffers: list[Any], /) -> Walk:
        """Each buffer's elements in row-major order, whatever its strides."""
    @staticmethod
    def extents(memory: NDArray[Any], offsets: Sequence[int], sizes: Sequence[int], /) -> Walk: ...
    @property
    def nbytes(self) -> int: ...
    def part(self, begin: int, nbytes: int, /) -> Walk: ...
    def spans(self, limit: int = ...) -> list[tuple[int, int]]:
        """Each contiguous (address, size), in order, with adjacent pieces merged."""

class Gate:
    """Every write to a destination passes through its gate."""

    def begin_close(self) -> None:
        """After this returns, no write will start. Never waits."""
    def close(self) -> None:
        """Also waits, without the GIL, until no write is running: a second on a dead RDMA link."""
    def close_at(self, deadline: float, /) -> None:
        """It closes by itself at that `time.monotonic()`, even if the process is stopped then."""
    @property
    def closed(self) -> bool: ...
    @property
    def has_writers(self) -> bool: ...

class Reader:
    """A transport's reading end, for host memory. It keeps no memory or socket alive."""

    @staticmethod
    def of_memory(pid: int, regions: _Numbers, /) -> Reader:
        """The regions are in that process, or with 0 in this one. The last has the holds."""
    @staticmethod
    def of_sockets(sockets: list[int], hold_region: int, timeout: float, /) -> Reader: ...
    def read(
        self, source: Sequence[Any], destination: Walk, gate: Gate, holds: Sequence[int], /
    ) -> bool:
        """Whether the gate is still open, and the holds stood after the copy."""

class Expectation:
    """A receive, as the dispatcher knows it."""

    nbytes: int  # All that it wants.
    started: float  # When its first announcement was taken, or 0.
    def claims(self) -> list[tuple[int, int, int, int]]:
        """Each one's sender, layer, start and end. Only once it has been withdrawn."""

RING_BYTES: int

class Ring:
    """See native/wire/ring.h."""

    def __init__(self, fd: int, /) -> None: ...
    def send(self, socket: int, data: bytearray, /) -> int:
        """As `send_now`, but a lone announcement goes through the ring if it can."""

class Dispatcher:
    """See native/handoff/dispatcher.h. Only `run`, `copy` and `sleep` release the GIL."""

    def __init__(self, regions: _Numbers, layers: list[tuple[int, int, int]], /) -> None: ...
    def open(self, senders: int, sleep: int, outer: int, inner: int, /) -> None: ...
    def run(self) -> None: ...
    def close(self) -> None: ...
    def events(self) -> list[tuple[int, int, Any]]:
        """Each one's kind, sender and detail: a frame, an errno, or what was copied."""
    def resume(self) -> None: ...
    def copies_of(self, expectation: Expectation, /) -> list[tuple[int, int, Any]]: ...
    def discard(self, expectation: Expectation, /) -> None: ...
    def remind(self) -> None: ...
    def add(
        self,
        sender: int,
        socket: int,
        ring: Ring | None,
        reader: Reader,
        forms: list[Any],
        pairs: list[tuple[int, ...]],
        pools: list[tuple[int, int] | None],
        /,
    ) -> None: ...
    def remove(self, sender: int, /) -> None: ...
    def copy(self, sender: int, /) -> None: ...
    def interrupt(self, sender: int, /) -> None: ...
    def expect(
        self, number: int, keys: list[str | int], selection: Any, gate: Gate, /
    ) -> Expectation: ...
    def take(
        self, expectation: Expectation, sender: int, hold: int, selection: Any, layer: int | None
    ) -> bool: ...
    def withdraw(self, expectation: Expectation, /) -> None: ...
    def taken(self, expectation: Expectation, /) -> dict[int, int]:
        """How many announcements, by sender."""
    def has(self, expectation: Expectation, layer: int | None) -> bool: ...
    def spin(self, expectation: Expectation, layer: int | None, seconds: float) -> bool: ...
    def sleep(self, expectation: Expectation, layer: int | None, seconds: float) -> bool: ...

_Cut = tuple[bytes, tuple[tuple[int, int], ...], int]  # The rows, loops and run of Pieces.

def cut(
    form: Any, start: int, end: int, source_table: _Numbers, destination_table: _Numbers, /
) -> list[tuple[_Cut, _Cut]]:
    """The source's and the destination's pieces for these positions, without their bases."""

_Folded = tuple[bytes, bytes, bytes, tuple[tuple[int, int], ...], int]  # As the fields of Pieces.

class Table:
    """Copies, each a source address, a destination address and a length. Not thread-safe."""

    nbytes: int
    def __len__(self) -> int: ...
    def add(
        self, sources: Sequence[int], destinations: Sequence[int], lengths: Sequence[int], /
    ) -> None:
        """Empty copies are left out. After an error, none of these has been added."""
    def fold(
        self, begin: int, end: int, source_regions: _Numbers, destination_regions: _Numbers, /
    ) -> list[tuple[_Folded, _Folded]]:
        """Those copies as the two sides of a plan, in any order. See native/copy/table.h."""

def first_outside(table: bytes, blocks: int, /) -> int:
    """The index of the first int64 that is not in [0, blocks), or -1."""

def stripes(nbytes: int, streams: int, /) -> list[tuple[int, int]]:
    """The start and size of each connection's part. A small transfer has one."""

def serve_reads(socket: int, regions: _Numbers, /) -> None:
    """Answers the reads of `tcp`. It ends with OSError, or with ValueError for a wrong one."""

def send_now(socket: int, data: bytes | bytearray, /) -> int:
    """Never waits, and keeps the GIL."""

def copy(source: Walk, destination: Walk, gate: Gate, portable: bool = False) -> None: ...
def read_process(pid: int, source: Walk, destination: Walk, gate: Gate, /) -> None: ...
def send(socket: int, source: Walk, timeout: float, /) -> None: ...
def receive(socket: int, destination: Walk, gate: Gate, timeout: float, /) -> None: ...
def receive_soon(socket: int, seconds: float, /) -> bytes:
    """Spin until bytes arrive, and read up to 4 KiB. Empty if none came, or the socket closed."""

def gather_table(source: Walk, destination: Walk, /) -> tuple[_Numbers, int]:
    """The table that cuda/gather.cu takes, and its number of tiles."""

def join(buffers: list[Any], /) -> bytes: ...
def copy_threads() -> int: ...
def set_cpus(quota: int, nodes: dict[int, list[int]], /) -> None:
    """How many CPUs' time copies may use, and the CPUs of each NUMA node."""

def write_file(fd: int, offset: int, source: Walk, /) -> None: ...
def has_streaming_stores() -> bool: ...
def fence() -> None: ...
def map(
    fd: int, nbytes: int, protection: int, flags: int, offset: int = 0, keep: object = None
) -> NDArray[np.uint8]:
    """Part of a file, aligned for huge pages. It, and `keep`, live until its last view dies."""

def remap_privately(view: NDArray[Any], fd: int, offset: int, /) -> None:
    """Make a view from `map`, which shows the file from `offset`, copy-on-write."""

def madvise(address: int, nbytes: int, advice: int, /) -> None: ...

class Slice:
    """Bytes of a flat buffer, as a buffer that keeps it and `keep`. ValueError if outside it."""

    def __init__(self, memory: Any, offset: int, nbytes: int, keep: object = ..., /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Imported:
    """A DLPack tensor, whose memory it keeps alive. On the host, it is a buffer for `Walk.over`."""

    address: int
    dtype: tuple[int, int]  # DLPack's type code, and bits.
    shape: tuple[int, ...]
    form: tuple[int, ...]  # The dtype, and then the shape.
    strides: tuple[int, ...]  # In bytes.
    nbytes: int
    contiguous: bool
    def __init__(self, capsule: object, /) -> None: ...
    def hold_storage(self, torch_tensor: object, /) -> None:
        """Keep its memory even if the tensor is given other. TypeError if it has none."""

def import_torch(exporter: object, tensor: object, /) -> Imported | None:
    """None unless the tensor's values lie, as they are, in strided host memory.

    `exporter` is the capsule of DLPack's C exchange API, or a function that gives a tensor's own.
    It holds the storage, as `hold_storage` does.
    """

def import_all_torch(
    exporter: object, kind: type, tensors: list[Any], /
) -> tuple[list[Imported], list[tuple[int, ...]]] | None:
    """Each as `import_torch` gives it, and its form. None unless all are exactly of that class."""

def survey_torch(
    exchange: object, tensor_class: type, parameter_class: type, tensors: list[Any], /
) -> tuple[bytes, list[tuple[int, int, tuple[int, ...], tuple[int, ...], int | None]], list[Any]]:
    """As `import_torch` of each, on the host or a CUDA GPU.

    As int64, each one's address and the number of its layout, or -1 if it is declined. Then each
    layout's type code, bits, shape, strides and GPU. Then the storages.
    """

def make_tensor(
    exchange: object, code: int, bits: int, shape: tuple[int, ...], offset: int, memory: Any, /
) -> Any:
    """A view in that framework. None unless the memory is writable, contiguous and aligned."""

def split_rows(
    exchange: object, flat: NDArray[Any], code: int, axes: bytes, indexes: Sequence[int], /
) -> list[Any]:
    """Some of a pack's rows, as tensors of the framework whose C exchange API this is."""

def measure_rows(buffers: list[Any], /) -> tuple[list[int], list[int], bytes]:
    """Each one's bytes, and first axis or -1; and as int64, each one's ndim and then its shape."""

def make_capsule(array: NDArray[Any], code: int, /) -> object:
    """A DLPack capsule that keeps the array alive. Its strides must be whole elements."""

def make_cuda_capsule(
    owner: object,
    address: int,
    device: int,
    code: int,
    bits: int,
    shape: Sequence[int],
    strides: Sequence[int],
    /,
) -> object:
    """A DLPack capsule of GPU memory that keeps `owner` alive. Strides are in elements."""

def address_of(array: NDArray[Any], /) -> int: ...

class Pin:
    """A value in the arena, as a read-only buffer. Its bytes stay put for as long as this lives."""

    offset: int
    nbytes: int
    start: bytes  # The first 64.
    version: int
    owner: Any
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Lookup:
    """See native/store/lookup.h. `owner` must keep this and its mappings alive. Pins keep it."""

    def __init__(
        self,
        index: NDArray[Any],
        writable: NDArray[Any],
        readable: NDArray[Any],
        pin_table: NDArray[Any],
        /,
    ) -> None: ...
    def usable(self) -> bool:
        """Whether the node is alive, and the pin table is this process's own."""
    def switch_table(self, pin_table: NDArray[Any], /) -> None: ...
    def get(self, owner: object, key: object, /) -> Pin | None:
        """None unless all is well and the key is in memory."""
    def find(self, owner: object, keys: Sequence[str], /) -> list[Pin | None] | None:
        """One snapshot, or None if the node kept changing the index."""
    def contains(self, key: str, /) -> bool | None: ...
    def pin(self, owner: object, offset: int, nbytes: int, version: int, /) -> Pin: ...

class Reservation:
    count: int
    offsets: list[int]

class ChangeServer:
    """See native/store/change_server.cpp. Its totals are of the values that it has stored."""

    writes: int
    written_bytes: int
    def __init__(self, index: IndexWriter, epoll: int, lock: object, /) -> None: ...
    def poll(
        self,
        seconds: float | None,
        clients: dict[int, tuple[bytearray, bytearray, Any]],
        on_put: Callable[[list[str], int, bool], None],
        every_put: bool,
        on_delete: Callable[[list[str]], None],
        /,
    ) -> list[tuple[int, int]]:
        """As `epoll.poll`, without the events that it has served.

        `clients` gives each Unix socket's unparsed bytes, unsent bytes and owner. It serves those
        with no such bytes, whose owner has not `ended`. The callbacks come after a reply, and
        still under the lock. `on_put` gets the keys, expiry and cache flag, of `every_put` or else
        of those that expire.
        """

class IndexWriter:
    """See native/store/index_writer.h. It does not keep its two mappings alive."""

    count: int
    cache_count: int
    plain_bytes: int
    free: int
    def __init__(self, index: NDArray[Any], arena: NDArray[Any], /) -> None: ...
    def come_alive(self) -> None: ...
    def should_reclaim(self) -> bool: ...
    def can_index(self, keys: int, /) -> bool: ...
    def new_versions(self, count: int, /) -> int: ...
    def extend(self, offset: int, nbytes: int, /) -> None: ...
    def rehash(self, slots: int, /) -> None: ...
    def reserve(self, keys: Sequence[str], sizes: Sequence[int], /) -> Reservation | None: ...
    def fill(self, reservation: Reservation, values: Sequence[bytes], /) -> None: ...
    def discard(self, reservation: Reservation, /) -> None: ...
    def publish(self, what: Reservation, version: int, expires: int, cache: bool, /) -> None: ...
    def publish_each(
        self, what: Reservation, versions: Sequence[int], expiries: Sequence[int], cache: bool, /
    ) -> None:
        """An entry whose version is 0 is discarded."""
    def remove(self, keys: Sequence[str], /) -> None: ...
    def mark_chained(self, keys: Sequence[str], /) -> None: ...
    def reclaim(self, pinned: Sequence[int], /) -> None: ...
    def compact(self, pinned: Sequence[int], nbytes: int, /) -> None: ...
    def begin_change(self) -> None: ...
    def end_change(self) -> None: ...
    def find(
        self, keys: Sequence[str], touch: bool, record: Callable[..., _T], /
    ) -> list[_T | None]:
        """`record` gets an offset, size, version, expiry, cache flag and time of last use."""
    def keys(self, prefix: str, /) -> list[str]: ...
    def coldest(self, count: int, cache_only: bool, /) -> list[tuple[str, int]]:
        """Keys with their times of last use, oldest first. `cache_only` omits chained ones too."""
    def expired(self, now: int, /) -> tuple[list[str], int]:
        """The expired keys, and the soonest expiry of the others."""
