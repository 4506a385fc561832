"""One end of a KV hand-off, for each peer. Times are comparable across processes."""

import time

import numpy as np

from benchmarks.sides import digest, noise

TIMEOUT = 100


class Pool:
    """Ordinary numpy memory: [tensors, blocks, piece bytes]."""

    def __init__(self, shape):
        self.pool = noise(int(np.prod(shape))).reshape(shape)
        self.address, self.piece = self.pool.ctypes.data, shape[2]

    def digest(self, table):
        return digest(tensor[table] for tensor in self.pool)

    def indices(self, table):
        tensors, blocks, _ = self.pool.shape
        return (np.arange(tensors)[:, None] * blocks + table).ravel()


class Nixl(Pool):
    def __init__(self, shape, name):
        from nixl_cu12 import nixl_agent, nixl_agent_config

        super().__init__(shape)
        # Its progress thread spins, and takes a core from the copy; the target polls instead.
        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False))
        self.agent.register_memory([(self.address, self.pool.nbytes, 0, "")], "DRAM")

    def describe(self):
        return self.agent.get_agent_metadata(), self.address

    def meet(self, metadata, address):
        self.peer, self.peer_address = self.agent.add_remote_agent(metadata), address
        every = self.indices(np.arange(self.pool.shape[1]))
        prepare = self.agent.prep_xfer_dlist
        self.ours = prepare("", self._descriptors(self.address, every), "DRAM")
        self.theirs = prepare(self.peer, self._descriptors(address, every), "DRAM")

    def write(self, source, destination, prepared):
        """With descriptor lists prepared once, as vLLM does, or built for each request."""
        agent, started = self.agent, time.monotonic()
        ours, theirs = self.indices(source), self.indices(destination)
        if prepared:
            ours, theirs = ours.astype(np.int32), theirs.astype(np.int32)
            handle = agent.make_prepped_xfer("WRITE", self.ours, ours, self.theirs, theirs, b"done")
        else:
            ours = agent.get_xfer_descs(self._descriptors(self.address, ours), "DRAM")
            theirs = agent.get_xfer_descs(self._descriptors(self.peer_address, theirs), "DRAM")
            handle = agent.initialize_xfer("WRITE", ours, theirs, self.peer, b"done")
        state = agent.transfer(handle)
        while state == "PROC" and time.monotonic() < started + TIMEOUT:
            state = agent.check_xfer_state(handle)
        if state != "DONE":
            raise RuntimeError(f"The transfer ended in state {state}.")
        agent.release_xfer_handle(handle)
        return started

    def wait(self):
        deadline = time.monotonic() + TIMEOUT
        while not self.agent.get_new_notifs():
            if time.monotonic() > deadline:
                raise TimeoutError("The notification did not come.")
        return time.monotonic()

    def _descriptors(self, address, indices):
        rows = np.zeros((len(indices), 3), np.uint64)
        rows[:, 0], rows[:, 1] = address + indices * self.piece, self.piece
        return rows


class Mooncake(Pool):
    BATCH = 8192  # It refuses more pieces than its queue holds.

    def __init__(self, shape):
        from mooncake.engine import TransferEngine

        super().__init__(shape)
        self.engine = TransferEngine()
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
            raise RuntimeError("The Transfer Engine did not start.")
        self.engine.register_memory(self.address, self.pool.nbytes)

    def describe(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.address

    def meet(self, peer, address):
        self.peer, self.peer_address = peer, address

    def read(self, source, destination):
        started = time.monotonic()
        theirs = (self.peer_address + self.indices(source) * self.piece).tolist()
        ours = (self.address + self.indices(destination) * self.piece).tolist()
        for first in range(0, len(ours), self.BATCH):
            batch = ours[first : first + self.BATCH], theirs[first : first + self.BATCH]
            if self.engine.batch_transfer_sync_read(
                self.peer, *batch, [self.piece] * len(batch[0])
            ):
                raise RuntimeError("The transfer failed.")
        return time.monotonic() - started
