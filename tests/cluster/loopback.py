"""Directory servers and nodes on loopback, for tests that need no hosts of their own."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import tempfile

import valkey

from tensorferry import Store
from tensorferry.node.cluster.directory import Directory, Server
from tests.cluster.rig import SERVER, Process
from tests.support import eventually

NODE = "a" * 16


class LocalDirectory(Process):
    """With a certificate and its key, its port speaks TLS. `client` uses a socket file."""

    def __init__(self, certificate=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"valkey://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory()
        path = f"{self._folder.name}/socket"
        options = {"bind": "127.0.0.1", "port": self.port, "unixsocket": path, "save": ""}
        options |= {"dir": self._folder.name, "repl-diskless-sync-delay": 0, "hz": 100}
        if certificate:
            options |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "no"}
            options |= {"tls-cert-file": certificate[0], "tls-key-file": certificate[1]}
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        self.process = subprocess.Popen([SERVER, *words], stdout=subprocess.DEVNULL)
        self.client = valkey.Valkey(unix_socket_path=path, socket_timeout=30)

    def __enter__(self):
        def answers():
            with contextlib.suppress(valkey.ConnectionError):
                return self.client.ping()

        with contextlib.ExitStack() as stack:
            stack.push(self)
            eventually(answers, 30)
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()
        self._folder.cleanup()

    def follow(self, primary):
        """Returns once it has just what the primary has."""
        self.client.replicaof("127.0.0.1", primary.port)

        def is_synchronised():
            with contextlib.suppress(valkey.BusyLoadingError):
                return self.client.info("replication")["master_link_status"] == "up"

        eventually(is_synchronised, 30)

    def promote(self):
        self.client.replicaof("no", "one")


@contextlib.contextmanager
def connected(url, node=NODE):
    directory = Directory(Server(url), node, node)
    try:
        yield directory
    finally:
        directory.close()
        directory.listen(lambda _: None)


class LocalNode(Process):
    def __init__(self, url, folder=None):
        self._command = [sys.executable, "-m", "tensorferry", "serve", "--directory", url]
        self._command += ["--listen", "127.0.0.1:0", "--capacity", "1MiB"]
        self._command += ["--dir", folder] if folder else []
        self.store = None

    def start(self):
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        self.process = subprocess.Popen(self._command, stdout=subprocess.PIPE, text=True, env=env)
        assert select.select([self.process.stdout], [], [], 60)[0]
        self.store = Store(self.process.stdout.readline())

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0
        self.close()

    def close(self):
        self.kill()
        if self.store:
            self.store.close()
