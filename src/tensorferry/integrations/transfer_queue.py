"""The store as a storage backend of TransferQueue. Importing this registers it as "Tensorferry"."""

import contextlib
import functools
import secrets
import weakref
from typing import Any

import numpy as np
from transfer_queue.client import AsyncTransferQueueClient
from transfer_queue.storage.bootstrap import StorageBootstrapProvider
from transfer_queue.storage.clients.base import StorageClientFactory, StorageKVClient
from transfer_queue.storage.managers.base import KVStorageManager, StorageManagerFactory

from tensorferry.errors import TensorferryError
from tensorferry.store.client import Store
from tensorferry.store.protocol import MAX_BATCH
from tensorferry.tensors.frameworks import framework_of

__all__ = ["BACKEND"]

BACKEND = "Tensorferry"
_OPTIONS = ("address", "transport", "capacity", "dir", "disk_capacity")
_CANNOT_LOAD = (
    f"The {BACKEND} backend cannot load a TransferQueue checkpoint: it does not restore the "
    "values, so keys would read other rows' data. Nothing was changed. Use the SimpleStorage "
    "backend for a job that resumes from checkpoints."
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
        keys = store.keys(prefix)
        for start in range(0, len(keys), MAX_BATCH // 4):
            store.delete(*keys[start : start + MAX_BATCH // 4])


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
        self._prefix: str = config["job"].prefix
        self.store = Store(config["job"].address, transport=config.get("transport"))

    def put(self, keys: list[str], values: list[Any]) -> None:
        self.store.mset(self._keys(keys), list(map(_stored, values)))

    def get(
        self,
        keys: list[str],
        shapes: Any = None,
        dtypes: Any = None,
        custom_backend_meta: Any = None,
    ) -> list[Any]:
        return list(map(_restored, self.store.mget(self._keys(keys))))

    def clear(self, keys: list[str], custom_backend_meta: Any = None) -> None:
        self.store.delete(*self._keys(keys))

    def _keys(self, keys: list[str]) -> list[str]:
        return [self._prefix + key for key in keys]


@StorageManagerFactory.register(BACKEND)
class _Manager(KVStorageManager):
    def __init__(self, controller_info: Any, config: Any, zmq_context: Any = None) -> None:
        super().__init__(controller_info, {**config, "client_name": BACKEND}, zmq_context)

    async def load_checkpoint(self, checkpoint_dir: str) -> None:
        raise NotImplementedError(_CANNOT_LOAD)

    def close(self) -> None:
        super().close()
        if client := getattr(self, "storage_client", None):
            client.store.close()


_load_controller = AsyncTransferQueueClient.async_load_controller_checkpoint


@functools.wraps(_load_controller)
async def _load_controller_unless_ours(self: Any, *args: Any, **options: Any) -> None:
    if isinstance(getattr(self, "storage_manager", None), _Manager):
        raise NotImplementedError(_CANNOT_LOAD)
    await _load_controller(self, *args, **options)


# For a checkpoint without values, TransferQueue asks no backend. It restores only its controller,
# whose old indexes may since have been given to other rows.
AsyncTransferQueueClient.async_load_controller_checkpoint = _load_controller_unless_ours


def _stored(cell: Any) -> Any:
    """Tags every cell but a tensor, since numpy strings cannot be stored as they are."""
    if type(cell).__name__ == "NonTensorData":
        cell = cell.data
    if isinstance(cell, np.ndarray | np.generic) and cell.dtype.kind in "OSU":
        shape = cell.shape if isinstance(cell, np.ndarray) else None
        return cell.reshape(-1).tolist(), cell.dtype.str, shape
    return cell if framework_of(cell) else (cell,)


def _restored(value: Any) -> Any:
    if type(value) is not tuple:
        # A copy, since TransferQueue's users write to the arrays that they get.
        return value.copy() if isinstance(value, np.ndarray) else value
    if len(value) == 1:
        return value[0]
    items, dtype, shape = value
    array = np.fromiter(items, dtype, len(items))
    return array[0] if shape is None else array.reshape(shape)
