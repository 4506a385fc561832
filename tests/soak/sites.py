"""A node alone or a cluster, with its clients, and what must be true of it in the end."""

import contextlib
import functools
import itertools
import sys

from tensorferry import Queue, Store, TensorferryError, WeightSync
from tests.cluster.rig import SERVER, soon
from tests.soak import keys
from tests.soak.rows import QUEUE, TASKS
from tests.soak.stage import PATIENCE, Server


class Site:
    """Each node listens on a socket file, and on a port. `env` is theirs."""

    def __init__(self, stage, name, *, nodes=1, env, capacity="24MiB"):
        self.stage, self.name, self.env, self._lives = stage, name, env, {}
        options = ["--capacity", capacity]
        if nodes > 1:
            host, port = (address := stage.address()).split(":")
            command = [SERVER, "--bind", host, "--port", port, "--save", "", "--dir", stage.folder]
            stage.directories.append(self._serve("directory", command))
            options += ["--directory", f"valkey://{address}"]
        self.sockets = [str(stage.folder / f"{name}{n}") for n in range(nodes)]
        self.ports = [stage.address() for _ in range(nodes)]
        for n, (socket, port) in enumerate(zip(self.sockets, self.ports, strict=True)):
            command = [sys.executable, "-m", "tensorferry", "serve", "--listen", socket, *options]
            command += ["--listen", port, "--dir", f"{socket}.disk"]
            stage.nodes.append(self._serve(f"node{n}", command, is_member=nodes > 1))
        stage.wait_until(lambda: [node.name for node in stage.nodes if not node.is_ready()])
        with self._open(0) as store:
            Queue(store, QUEUE, tasks=TASKS, max_bytes="2MiB", max_tries=10_000).close()
            store.flush()

    def _serve(self, name, command, **options):
        def count_life():
            self._lives[name] = self._lives.get(name, 0) + 1
            self.stage.post(f"{self.name}.lives", self._lives)

        count_life()
        arguments = self.stage.folder, f"{self.name}-{name}", command, self.env
        return self.stage.own(Server(*arguments, on_kill=count_life, **options))

    def _open(self, node):
        return Store(self.sockets[node])

    def add(self, kind, transport, *, survives=False, **options):
        """A client by `tcp` uses the ports, and so has TLS if the nodes do."""
        nodes = self.ports if transport == "tcp" else self.sockets
        options |= {"site": self.name, "nodes": nodes, "transport": transport}
        self.stage.add(kind, self.name, survives=survives, env=self.env, **options)

    def check_rows(self):
        """Every row that was flushed reaches the end. Call it while the clients still run."""
        stage, ours = self.stage, f"{self.name}-*"
        with self._open(0) as store, soon(lambda: Queue(store, QUEUE), PATIENCE) as queue:
            queue.finish()
            stage.wait_until(lambda: queue.stats()["rows"] and queue.stats())
        put, selected = set(stage.notes("put", ours)), stage.notes("selected", ours)
        assert put
        assert not put - set(stage.notes("trained", ours)), "rows were lost"
        assert len(set(selected)) == len(selected) > 0, "an entry of a KVBuffer was taken twice"

    def check_weights(self):
        """Call it once the clients are dead. The next version frees all that they left."""
        assert len(set(self.stage.notes("loaded", f"{self.name}-*"))) > 1
        with self._open(0) as store:
            sync = WeightSync(store, "policy", keep=1)
            versions = itertools.count(1 << 40)

            def left():
                soon(lambda: sync.publish(next(versions), {}), PATIENCE)
                return [key for key in soon(lambda: store.keys(".weights")) if "/packs/" in key]

            self.stage.wait_until(left)

    def check_keys_and_room(self):
        """Call it once the clients are dead: whatever they held must have come back."""
        stage = self.stage
        with contextlib.ExitStack() as stack:
            stores = [stack.enter_context(self._open(n)) for n in range(len(self.sockets))]
            for path in stage.folder.glob(f"{self.name}-*.claims"):
                for key in stage.read(path.name):
                    for node, store in enumerate(stores):
                        check = keys.check, stage, self.name, store, node, path.stem, key
                        soon(functools.partial(*check), PATIENCE)

            def held():
                try:
                    stores[0].delete(
                        *(k for p in ("", ".queue", ".weights") for k in stores[0].keys(p))
                    )
                    figures = [store.stats() for store in stores]
                except TensorferryError as error:
                    return error
                names = "keys", "used", "pinned", "disk_used"
                return [(n, k, f[k]) for n, f in enumerate(figures) for k in names if f[k]]

            stage.wait_until(held)
