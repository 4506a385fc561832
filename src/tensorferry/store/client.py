"""`Store` and `store.aio`: the same calls, blocking or as coroutines."""

import contextlib
import functools
import os
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from tensorferry.lifetime import Closing
from tensorferry.store import calls
from tensorferry.store.connection import Connection
from tensorferry.store.creation import Creation
from tensorferry.store.embedded import EmbeddedNode, Start
from tensorferry.store.protocol import check_sizes
from tensorferry.store.session import Session, Target
from tensorferry.store.steps import Steps, documented, run, run_async
from tensorferry.store.values import unpack
from tensorferry.transfer.address import check as check_address
from tensorferry.transfer.auth import Token

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Call = Callable[Concatenate[Session, _P], Steps[_T]]


def _blocking(call: _Call[_P, _T]) -> Callable[Concatenate["Store", _P], _T]:
    def method(self: "Store", /, *args: _P.args, **options: _P.kwargs) -> _T:
        session = self._connection.session()
        return run(session, call(session, *args, **options))

    return documented(method, call, hidden=1)


def _awaitable(
    call: _Call[_P, _T],
) -> Callable[Concatenate["AsyncStore", _P], Coroutine[Any, Any, _T]]:
    async def method(self: "AsyncStore", /, *args: _P.args, **options: _P.kwargs) -> _T:
        session = await self._session()
        return await run_async(session, call(session, *args, **options))

    return documented(method, call, hidden=1)


class Store(Closing):
    """Tensors and plain values by key, shared between processes. Thread-safe.

    With no address it starts a private node, which ends with this object. `capacity` is then a
    ceiling on its memory, and `dir` a folder for a disk tier of up to `disk_capacity`.
    """

    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        *,
        capacity: int | str | None = None,
        dir: str | os.PathLike[str] | None = None,
        disk_capacity: int | str | None = None,
        token: str | bytes | None = None,
        transport: str | None = None,
    ) -> None:
        if transport not in (None, "shm", "rdma", "tcp"):
            raise ValueError(f"A store's transport is 'shm', 'rdma' or 'tcp', not {transport!r}.")
        key, node = Token(token), None
        if address is None:
            memory, disk = check_sizes(capacity, dir, disk_capacity)
            folder = None if dir is None else os.fsencode(os.path.expanduser(dir))
            node = EmbeddedNode(Start(key.reveal(), memory, folder, disk))
        elif (capacity, dir, disk_capacity) != (None, None, None):
            raise ValueError("capacity, dir and disk_capacity are for a new node, not an address.")
        self.address = node.address if node else check_address(address)
        self._token = token
        self._connection = Connection(Target(self.address, key, transport), node)
        self._close = weakref.finalize(self, self._connection.close)
        try:
            self._connection.session()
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
        session = self._connection.current
        if out is None and timeout == 0 and session and (attachment := session.attachment):
            pin = attachment.lookup.get(attachment, key) if session.pid == os.getpid() else None
            if pin is not None and (session.alone or pin.version & 1):
                return unpack(pin, framework, copy)
        return self._get(
            key, out=out, timeout=timeout, framework=framework, copy=copy, stream=stream
        )

    get.__doc__ = calls.get.__doc__

    @contextlib.contextmanager
    def mcreate(
        self,
        keys: Sequence[str],
        specs: Sequence[tuple[Any, Any]],
        *,
        ttl: float | None = None,
        cache: bool = False,
        framework: str = "numpy",
    ) -> Iterator[list[Any]]:
        """Uninitialised tensors, one for each (shape, dtype), to fill in place.

        Leaving the block commits them all; an exception discards them. Writes after that never
        reach the store.
        """
        creation, commit = Creation(keys, specs, ttl, cache, framework), False
        session = self._connection.session()
        tensors = [run(session, creation.begin(session))]
        try:
            yield tensors.pop()
            commit = True
        finally:
            run(session, creation.end(session, commit))

    @property
    def aio(self) -> "AsyncStore":
        """The same calls as coroutines."""
        return AsyncStore(self)

    def close(self) -> None:
        """Disconnect, and stop an embedded node after a last flush. Tensors stay valid."""
        self._close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets a client of the same node."""
        options = {"token": self._token, "transport": self._connection.target.transport}
        return functools.partial(Store, self.address, **options), ()  # type: ignore[arg-type]


class AsyncStore:
    """`store.aio`. All of a loop's calls share one connection, and a wait takes no thread."""

    def __init__(self, store: Store) -> None:
        self._store = store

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
        framework: str = "numpy",
    ) -> AsyncIterator[list[Any]]:
        """As `Store.mcreate`, with `async with`."""
        creation, commit = Creation(keys, specs, ttl, cache, framework), False
        session = await self._session()
        tensors = [await run_async(session, creation.begin(session))]
        try:
            yield tensors.pop()
            commit = True
        finally:
            await run_async(session, creation.end(session, commit))

    async def _session(self) -> Session:
        return await self._store._connection.session_async()


def run_on(store: Store, call: _Call[_P, _T], *args: _P.args, **options: _P.kwargs) -> _T:
    """For the layers above, which have calls of their own."""
    session = store._connection.session()
    return run(session, call(session, *args, **options))
