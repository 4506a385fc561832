"""How an endpoint for tables behaves, and what it tells its owner."""

from collections.abc import Callable
from typing import NamedTuple

from tensorferry.transfer.rdma.nics import NicOptions
from tensorferry.transfer.tables.messages import Route


class Settings(NamedTuple):
    listen: str = "127.0.0.1:0"
    device: int | None = None  # The GPU that registered memory may be on.
    transport: str | None = None
    nic_options: NicOptions = NicOptions()
    timeout: float = 10  # Seconds for a table, beyond the time that its size is allowed.
    # Raises for a sender's model that must be refused. It runs before each pull and after it.
    check_model: Callable[[str], None] = lambda model: None
    # Each gets a transport's name, and the bytes of a pull that has succeeded.
    on_sent: Callable[[str, int], object] = lambda transport, nbytes: None
    on_received: Callable[[str, int], object] = lambda transport, nbytes: None

    def demand(self, route: Route) -> str | None:
        """An engine has some host memory even beside a GPU, and `cuda-ipc` cannot move that."""
        is_on_gpus = route.from_gpu and route.to_gpu
        return None if self.transport == "cuda-ipc" and not is_on_gpus else self.transport
