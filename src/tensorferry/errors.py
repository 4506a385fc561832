"""The errors that callers tell apart. Wrong arguments raise plain ValueError or TypeError."""


class TensorferryError(Exception):
    """The base of every error below."""


class Missing(TensorferryError, KeyError):
    """What was asked for is not there."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the message in quotes.


class Timeout(TensorferryError, TimeoutError):
    """A time limit ran out."""


class PeerLost(TensorferryError, ConnectionError):
    """The other side cannot be reached, has gone, or has restarted."""


class LayoutMismatch(TensorferryError, ValueError):
    """The two sides differ in layout, model or digest, so the bytes would mean something else."""


class Corrupt(TensorferryError, ValueError):
    """A file or message is not what its format requires."""


class StoreFull(TensorferryError, MemoryError):
    """There is too little memory, or a stated limit on waiting work was reached."""


class Unauthorized(TensorferryError, PermissionError):
    """A token or a ticket was refused."""


class Aborted(TensorferryError):
    """One side cancelled, aborted or closed."""


class Unavailable(TensorferryError):
    """A transport, device or framework cannot be used here."""


class Exhausted(OSError, Unavailable, StoreFull):
    """A process has run out of descriptors, mappings, address space or threads."""

    def __str__(self) -> str:
        return self.strerror or super().__str__()  # OSError would put the number in front.


class CudaError(TensorferryError, RuntimeError):
    """A CUDA call failed."""


class Finished(TensorferryError):
    """A queue has been finished, and the task has had all of its rows."""
