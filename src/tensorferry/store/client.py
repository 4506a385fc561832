"""`Store` and `store.aio`: the same calls, blocking or as coroutines."""

import contextlib
import functools
import os
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from tensorferry.arguments import path, seconds
from tensorferry.errors import Missing
from tensorferry.lifetime import Closing
from tensorferry.limits import naming_limits
from tensorferry.net.address import check as check_address
from tensorferry.net.auth import Token
from tensorferry.store import calls
from tensorferry.store.embedded import EmbeddedNode, Start, check_flush_every
from tensorferry.store.in_place import InPlaceWrite
from tensorferry.store.protocol import check_sizes
from tensorferry.store.session import IO_TIMEOUT, Session, Target
from tensorferry.store.sessions import Sessions
from tensorferry.store.steps import Steps, documented, run, run_async
from tensorferry.store.values import unpack

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Call = Callable[Concatenate[Session, _P], Steps[_T]]


def _blocking(call: _Call[_P, _T]) -> Callable[Concatenate["Store", _P], _T]:
    def method(self: "Store", /, *args: _P.args, **options: _P.kwargs) -> _T:
        session = self._own.get()
        return run(session, call(session, *args, **options))

    return documented(method, call, hidden=1)


def _awaitable(
    call: _Call[_P, _T],
) -> Callable[Concatenate["AsyncStore", _P], Coroutine[Any, Any, _T]]:
    async def method(self: "AsyncStore", /, *args: _P.args, **options: _P.kwargs) -> _T:
        session = await self._own.get_async()
        return await run_async(session, call(session, *args, **options))

    return documented(method, call, hidden=1)


class Store(Closing):
    """Tensors and plain values by key, shared between processes. Thread-safe.

    With no address it starts a private node, which ends with this object. `capacity` is then a
    ceiling on its memory, and `dir` a folder for a disk tier of up to `disk_capacity`, which is
    flushed every `flush_every` seconds. A node that is silent for `io_timeout` seconds is lost.
    """

    @naming_limits
    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        *,
        capacity: float | str | None = None,
        dir: str | os.PathLike[str] | None = None,
        disk_capacity: float | str | None = None,
        flush_every: float | None = None,
        token: str | bytes | None = None,
        transport: str | None = None,
        io_timeout: float | None = IO_TIMEOUT,
    ) -> None:
        if (io_timeout := seconds("io_timeout", io_timeout)) == 0:
            raise ValueError("io_timeout must be more than 0, or None to wait for ever.")
        if transport not in (None, "shm", "rdma", "tcp"):
            raise ValueError(f"A store's transport is 'shm', 'rdma' or 'tcp', not {transport!r}.")
        key, node = Token(token), None
        if address is None:
            memory, disk = check_sizes(capacity, dir, disk_capacity)
            folder = None if dir is None else os.fsencode(path("dir", dir))
            every = check_flush_every("flush_every", flush_every, dir)
            node = EmbeddedNode(
                Start(key.reveal(), memory, folder, disk, io_timeout=io_timeout, flush_every=every)
            )
        elif (capacity, dir, disk_capacity, flush_every) != (None,) * 4:
            raise ValueError(
                "capacity, dir, disk_capacity and flush_every are for a new node, not an address."
            )
        self.address = node.address if node else check_address(address)
        self._token = token
        self._sessions = Sessions(Target(self.address, key, transport, io_timeout), node)
        self._own = self._sessions.own
        self._close = weakref.finalize(self, self._sessions.close)
        try:
            self._own.get()
        except BaseException:
            self.close()
            raise

    set = _blocking(calls.set)
    mset = _blocking(calls.mset)
    mget = _blocking(calls.mget)
    pop = _blocking(calls.pop)
    delete = _blocking(calls.delete)
    keys = _blocking(calls.keys)
    flush = _blocking(calls.flush)
    stats = _blocking(calls.stats)
    __contains__ = _blocking(calls.contains)
    _get = _blocking(calls.get)

    def get(
        self,
        key: str,
        *,
        out: Any = None,
        timeout: float | None = 0,
        framework: str | None = None,
        copy: bool | None = None,
        stream: object = None,
    ) -> Any:
        # A value that is here and now needs no steps, which would double the time that it takes.
        session = self._own.current
        at_once = timeout == 0 and timeout is not False
        if out is None and at_once and session and (arena_map := session.arena_map):
            pin = arena_map.lookup.get(arena_map, key) if session.origin.is_here() else None
            if pin is not None and (session.alone or pin.version & 1):
                try:
                    return unpack(pin, framework, copy)
                except MemoryError:
                    with naming_limits:
                        raise
        return self._get(
            key, out=out, timeout=timeout, framework=framework, copy=copy, stream=stream
        )

    get.__doc__ = calls.get.__doc__

    def __getitem__(self, key: str) -> Any:
        return self.get(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self.set(key, value)

    def __delitem__(self, key: str) -> None:
        if not self.delete(key):
            raise Missing(f"The store has no key {key!r}.")

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __bool__(self) -> bool:
        """True even if it is empty, and without asking the node."""
        return True

    def __repr__(self) -> str:
        return f"<{'closed ' if self._own.closed else ''}Store at {self.address!r}>"

    @contextlib.contextmanager
    def mcreate(
        self,
        keys: Sequence[str],
        specs: Sequence[tuple[Any, Any]],
        *,
        ttl: float | None = None,
        cache: bool = False,
        copies: int = 1,
        framework: str = "numpy",
    ) -> Iterator[list[Any]]:
        """Uninitialised tensors, one for each (shape, dtype), to fill in place.

        Leaving the block commits them all; an exception discards them. Writes after that never
        reach the store.
        """
        in_place, commit = InPlaceWrite(keys, specs, ttl, cache, framework, copies), False
        session = self._own.get()
        tensors = [run(session, in_place.begin(session))]
        try:
            yield tensors.pop()
            commit = True
        finally:
            run(session, in_place.end(session, commit))

    @property
    def aio(self) -> "AsyncStore":
        """The same calls as coroutines."""
        return AsyncStore(self)

    def close(self) -> None:
        """Disconnect, and stop an embedded node after a last flush. Tensors stay valid."""
        self._close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets a client of the same node."""
        _, _, transport, io_timeout, _ = self._sessions.target
        options = {"token": self._token, "transport": transport, "io_timeout": io_timeout}
        return functools.partial(Store, self.address, **options), ()  # type: ignore[arg-type]


class AsyncStore:
    """`store.aio`. All of a loop's calls share one connection, and a wait takes no thread."""

    def __init__(self, store: Store) -> None:
        self._store = store  # Which would close if it were dropped.
        self._own = store._own

    def __repr__(self) -> str:
        return f"{self._store!r}.aio"

    set = _awaitable(calls.set)
    mset = _awaitable(calls.mset)
    get = _awaitable(calls.get)
    mget = _awaitable(calls.mget)
    pop = _awaitable(calls.pop)
    delete = _awaitable(calls.delete)
    contains = _awaitable(calls.contains)
    keys = _awaitable(calls.keys)
    flush = _awaitable(calls.flush)
    stats = _awaitable(calls.stats)

    @contextlib.asynccontextmanager
    async def mcreate(
        self,
        keys: Sequence[str],
        specs: Sequence[tuple[Any, Any]],
        *,
        ttl: float | None = None,
        cache: bool = False,
        copies: int = 1,
        framework: str = "numpy",
    ) -> AsyncIterator[list[Any]]:
        """As `Store.mcreate`, with `async with`."""
        in_place, commit = InPlaceWrite(keys, specs, ttl, cache, framework, copies), False
        session = await self._own.get_async()
        tensors = [await run_async(session, in_place.begin(session))]
        try:
            yield tensors.pop()
            commit = True
        finally:
            await run_async(session, in_place.end(session, commit))


def run_on(store: Store, call: _Call[_P, _T], *args: _P.args, **options: _P.kwargs) -> _T:
    """For the layers above, which have calls of their own."""
    session = store._own.get()
    return run(session, call(session, *args, **options))
