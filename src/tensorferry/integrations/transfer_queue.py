"""The store as a storage backend of TransferQueue. Importing this registers it as "Tensorferry"."""

import asyncio
import contextlib
import functools
import os
import secrets
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transfer_queue.client import AsyncTransferQueueClient
from transfer_queue.storage.bootstrap import StorageBootstrapProvider
from transfer_queue.storage.clients.base import StorageClientFactory, StorageKVClient
from transfer_queue.storage.managers.base import KVStorageManager, StorageManagerFactory

from tensorferry.errors import TensorferryError
from tensorferry.queue.columns import as_columns
from tensorferry.store import calls
from tensorferry.store.archive import ArchiveReader, ArchiveWriter, in_sections, write_back
from tensorferry.store.client import Store, run_on
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps
from tensorferry.tensors.codec import Encoded

__all__ = ["BACKEND"]

BACKEND = "Tensorferry"
_OPTIONS = ("address", "transport", "capacity", "dir", "disk_capacity")
_FILE, _MAGIC = "tensorferry.values", b"TFCELLS\1"
_CANNOT_LOAD = (
    f"The {BACKEND} backend cannot load a checkpoint that lacks its values, since keys would read "
    "other rows' data. It was saved with include_storage=False, or by another backend. Nothing was "
    "changed."
)


class _Job:
    """One TransferQueue's keys. Unpickling it from the configuration imports this module."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.prefix = f"transfer_queue/{secrets.token_hex(8)}/"


class _Lease:
    """TransferQueue drops this when it closes, or the driver exits."""

    def __init__(self, store: Store, job: _Job) -> None:
        weakref.finalize(self, _clear, store, job.prefix)


def _clear(store: Store, prefix: str) -> None:
    with store, contextlib.suppress(TensorferryError):
        run_on(store, _delete, prefix)


def _delete(session: Session, prefix: str) -> Steps[None]:
    yield from calls.delete_all(session, (yield from calls.keys(session, prefix)))


@StorageBootstrapProvider.register_provider(BACKEND)
def _bootstrap(conf: Any) -> _Lease:
    options = dict(conf.backend.get(BACKEND) or {})
    for unknown in options.keys() - _OPTIONS:
        raise ValueError(f"backend.{BACKEND} has no option {unknown!r}, only {_OPTIONS}.")
    store = Store(**options)
    job = _Job(store.address)
    conf.backend[BACKEND] = options | {"job": job}
    return _Lease(store, job)


@StorageClientFactory.register(BACKEND)
class _Client(StorageKVClient):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.prefix: str = config["job"].prefix
        self.store = Store(config["job"].address, transport=config.get("transport"))

    def put(self, keys: list[str], values: list[Any]) -> None:
        self.store.mset(self._keys(keys), values)

    def get(
        self,
        keys: list[str],
        shapes: Any = None,
        dtypes: Any = None,
        custom_backend_meta: Any = None,
    ) -> list[Any]:
        """Fields that are not torch's are copied: TransferQueue's users write to their arrays."""
        is_torch = [isinstance(dtype, torch.dtype) for dtype in dtypes or [None] * len(keys)]
        found: dict[str, Any] = {}
        for kind, copy in (True, None), (False, True):
            if some := [key for key, each in zip(keys, is_torch, strict=True) if each is kind]:
                found.update(zip(some, self.store.mget(self._keys(some), copy=copy), strict=True))
        return [found[key] for key in keys]

    def clear(self, keys: list[str], custom_backend_meta: Any = None) -> None:
        self.store.delete(*self._keys(keys))

    def _keys(self, keys: list[str]) -> list[str]:
        return [self.prefix + key for key in keys]


@StorageManagerFactory.register(BACKEND)
class _Manager(KVStorageManager):
    def __init__(self, controller_info: Any, config: Any, zmq_context: Any = None) -> None:
        super().__init__(controller_info, {**config, "client_name": BACKEND}, zmq_context)
        self.has_loaded_values = False  # For a controller's checkpoint that has yet to follow.

    @staticmethod
    def _generate_values(data: Any) -> list[Any]:
        """TransferQueue's own would take a field that all rows share for a sequence of cells."""
        columns = as_columns(data)
        return [cell for field in sorted(columns) for cell in columns[field]]

    async def save_checkpoint(self, checkpoint_dir: str) -> None:
        client, path = self.storage_client, os.path.join(checkpoint_dir, _FILE)
        await asyncio.to_thread(run_on, client.store, _save, client.prefix, path)

    async def load_checkpoint(self, checkpoint_dir: str) -> None:
        client, path = self.storage_client, os.path.join(checkpoint_dir, _FILE)
        self.has_loaded_values = False
        if not os.path.exists(path):
            raise NotImplementedError(_CANNOT_LOAD)
        await asyncio.to_thread(run_on, client.store, _load, client.prefix, path)
        self.has_loaded_values = True

    def close(self) -> None:
        super().close()
        if client := getattr(self, "storage_client", None):
            client.store.close()


_load_controller = AsyncTransferQueueClient.async_load_controller_checkpoint


@functools.wraps(_load_controller)
async def _load_controller_after_values(self: Any, *args: Any, **options: Any) -> None:
    if isinstance(manager := getattr(self, "storage_manager", None), _Manager):
        if not manager.has_loaded_values:
            raise NotImplementedError(_CANNOT_LOAD)
        manager.has_loaded_values = False
    await _load_controller(self, *args, **options)


# For a checkpoint without values, TransferQueue asks no backend. It restores only its controller,
# whose old indexes may since have been given to other rows.
AsyncTransferQueueClient.async_load_controller_checkpoint = _load_controller_after_values


def _save(session: Session, prefix: str, path: str) -> Steps[None]:
    """Cells that are cleared meanwhile are left out."""
    listed = yield from calls.listing(session, prefix)
    with contextlib.closing(ArchiveWriter(path, _MAGIC)) as archive:
        for keys in in_sections({key: nbytes for key, (nbytes, _) in listed.items()}):
            found, _ = yield from calls.fetch(session, keys, 0, False)
            cells = {key: each for key, each in zip(keys, found, strict=True) if each is not None}
            yield from archive.add([key.removeprefix(prefix) for key in cells], [*cells.values()])
            del found, cells
        yield from archive.commit()


def _load(session: Session, prefix: str, path: str) -> Steps[None]:
    """The file is checked first. A later failure leaves no cells, rather than the wrong ones."""

    def read(use: Callable[[dict[str, Encoded]], Iterable[Any]]) -> Steps[None]:
        with contextlib.closing(ArchiveReader(path, _MAGIC, "a file of cells")) as archive:
            while section := (yield from archive.read(list[str])):
                yield from use({prefix + key: cell for key, cell in zip(*section, strict=True)})

    yield from read(lambda _: ())
    try:
        yield from _delete(session, prefix)
        yield from read(functools.partial(write_back, session))
    except (TensorferryError, OSError):
        with contextlib.suppress(TensorferryError):
            yield from _delete(session, prefix)
        raise
