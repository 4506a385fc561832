"""One NIXL agent, in a Worker that runs in NIXL's own virtual environment."""

import time
import zlib

import numpy as np
from nixl_cu12 import nixl_agent, nixl_agent_config


class Side:
    """A pool of ordinary numpy memory: [tensors, blocks, piece bytes], registered once."""

    def __init__(self, name, tensors, blocks, piece):
        words = np.random.default_rng().bit_generator.random_raw((tensors, blocks, piece // 8))
        self.pool = words.view(np.uint8)
        # Its progress thread spins, and takes a core from the copy; the target polls instead.
        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False))
        self.agent.register_memory([(self.pool.ctypes.data, self.pool.nbytes, 0, "")], "DRAM")

    def describe(self):
        return self.agent.get_agent_metadata(), self.pool.ctypes.data

    def meet(self, metadata, address):
        self.peer, self.peer_address = self.agent.add_remote_agent(metadata), address
        every = self._indices(np.arange(self.pool.shape[1]))
        prepare = self.agent.prep_xfer_dlist
        self.ours = prepare("", self._descriptors(self.pool.ctypes.data, every), "DRAM")
        self.theirs = prepare(self.peer, self._descriptors(address, every), "DRAM")

    def write(self, source, destination, prepared):
        """With descriptor lists prepared once, as vLLM does, or built for each request."""
        agent, started = self.agent, time.monotonic()
        ours, theirs = self._indices(source), self._indices(destination)
        if prepared:
            handle = agent.make_prepped_xfer("WRITE", self.ours, ours, self.theirs, theirs, b"done")
        else:
            ours = agent.get_xfer_descs(self._descriptors(self.pool.ctypes.data, ours), "DRAM")
            theirs = agent.get_xfer_descs(self._descriptors(self.peer_address, theirs), "DRAM")
            handle = agent.initialize_xfer("WRITE", ours, theirs, self.peer, b"done")
        state = agent.transfer(handle)
        while state == "PROC" and time.monotonic() < started + 60:
            state = agent.check_xfer_state(handle)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended in state {state}.")
        agent.release_xfer_handle(handle)
        return started

    def wait(self):
        deadline = time.monotonic() + 60
        while not self.agent.get_new_notifs():
            if time.monotonic() > deadline:
                raise TimeoutError("NIXL's notification did not come.")
        return time.monotonic()

    def checksum(self, table):
        return zlib.crc32(np.ascontiguousarray(self.pool[:, table]))

    def _indices(self, table):
        tensors, blocks, _ = self.pool.shape
        return (np.arange(tensors)[:, None] * blocks + table).ravel().astype(np.int32)

    def _descriptors(self, address, indices):
        piece = self.pool.shape[2]
        rows = np.zeros((len(indices), 3), np.uint64)
        rows[:, 0], rows[:, 1] = address + indices.astype(np.int64) * piece, piece
        return rows
