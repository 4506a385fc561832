"""GPU memory without a framework, on NVIDIA's cuda-bindings. Importing this loads none of CUDA."""

from tensorferry.cuda.api import Runtime, runtime
from tensorferry.cuda.driver import find_loaded_library
from tensorferry.cuda.memory import Buffer, Pinned
from tensorferry.cuda.streams import Event, Stream

__all__ = ["Buffer", "Event", "Pinned", "Runtime", "Stream", "find_loaded_library", "runtime"]
