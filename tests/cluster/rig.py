"""A real directory server and real nodes, each on a host of its own.

A test reaches each of them by a socket file, which is to say as a process of that host would.
"""

import contextlib
import os
import re
import select
import shutil
import subprocess
import sys
import tempfile
import time

import valkey

from tensorferry import Store, TensorferryError
from tests.hosts import switched
from tests.support import ROOT, eventually

SERVER = shutil.which("valkey-server") or shutil.which("redis-server")
PASSWORD = "open-sesame"
# The nodes' user has just the rights that the docs give it.
_ACL = re.search(r"ACL SETUSER ([^`]*)", (ROOT / "docs/cluster.md").read_text())[1]
USER = _ACL.replace("PASSWORD", PASSWORD).split()


class Process:
    process = None

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.communicate(timeout=30)
            self.process = None


class Directory(Process):
    def __init__(self, host, folder, port=6379):
        self.host, self.folder, self.port = host, folder, port
        self.url = f"valkey://{USER[0]}:{PASSWORD}@{host.address}:{port}"
        self.socket = f"{folder}/directory{port}"
        self.client = valkey.Valkey(
            unix_socket_path=self.socket, password=PASSWORD, socket_timeout=30
        )

    def start(self, *more):
        """It is empty, unless a test has asked for a snapshot."""
        self.run("--dir", self.folder, "--save", "", "--user", *USER, *more)

    def run(self, *first):
        options = ["--bind", self.host.address, "--port", str(self.port)]
        options += ["--unixsocket", self.socket, "--requirepass", PASSWORD]
        command = [*self.host.enter, SERVER, *first, *options]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)

        def answers():
            with contextlib.suppress(valkey.ConnectionError):
                return self.client.ping()

        eventually(answers, 30)

    def ports_of(self, node):
        """Those from which that node sends commands, oldest first."""
        clients = sorted(self.client.client_list(_type="normal"), key=lambda each: int(each["id"]))
        origins = (each["addr"].rpartition(":") for each in clients)
        return [int(port) for host, _, port in origins if host == node.host.address]


class Node(Process):
    def __init__(self, host, folder, url, capacity, disk):
        self.host, self.url, self.capacity = host, url, capacity
        self.address, self.socket = f"{host.address}:7460", f"{folder}/{host.address}.sock"
        self.folder = f"{folder}/{host.address}" if disk else None
        self.store = None

    def launch(self):
        command = [*self.host.enter, sys.executable, "-m", "tensorferry", "serve"]
        command += ["--listen", self.socket, "--listen", self.address, "--directory", self.url]
        command += ["--capacity", self.capacity, *(["--dir", self.folder] if self.folder else [])]
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env)

    def wait(self):
        assert select.select([self.process.stdout], [], [], 60)[0]
        assert self.process.stdout.readline().strip() == self.address
        self.store = self.store or Store(self.socket)

    def start(self):
        self.launch()
        self.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0
        self.kill()

    def counter(self, name):
        return self.store.stats()["cluster"][name]


class Cluster:
    """The first two nodes have a disk tier, unless `disks` says otherwise."""

    def __init__(self, count=3, capacity="32MiB", disks=2, directory=Directory):
        with contextlib.ExitStack() as stack:
            self.folder = stack.enter_context(tempfile.TemporaryDirectory())
            switch, hosts = stack.enter_context(switched(count))
            self.directory = directory(switch, self.folder)
            self.nodes = [
                Node(host, self.folder, self.directory.url, capacity, n < disks)
                for n, host in enumerate(hosts)
            ]
            for each in (self.directory, *self.nodes):
                stack.callback(each.kill)
            self.directory.start()
            for node in self.nodes:
                node.launch()
            for node in self.nodes:
                node.wait()
                stack.enter_context(node.store)
            self.stores = [node.store for node in self.nodes]
            self.close = stack.pop_all().close

    def settle(self):
        """Wait until every running node has joined."""
        for node in self.nodes:
            if node.process:
                soon(lambda node=node: node.store.mget(["absent"], default=None))

    def mend(self):
        for node in self.nodes:
            node.host.unblock()
        if not self.directory.process:
            self.directory.start()
        for node in self.nodes:
            if not node.process:
                node.start()
        self.settle()


def soon(call, seconds=30):
    """What the call returns, once it no longer raises."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call()
        except TensorferryError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.02)
