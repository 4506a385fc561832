"""A directory of three real servers behind three real Sentinels, as docs/cluster.md advises."""

import contextlib
import pathlib

import valkey

from tests.cluster.rig import PASSWORD, USER, Directory
from tests.support import eventually

SERVICE = "ferry"


class Sentinels:
    """It takes the place of a `Directory` in a `Cluster`."""

    def __init__(self, host, folder):
        self.host, self._folder = host, folder
        self.servers = [Directory(host, folder, 6379 + n) for n in range(3)]
        self.sentinels = [Directory(host, folder, 26379 + n) for n in range(3)]
        hosts = ",".join(f"{host.address}:{each.port}" for each in self.sentinels)
        self.url = f"valkey+sentinel://{USER[0]}:{PASSWORD}@{hosts}/{SERVICE}/2"
        self.url += f"?sentinel_password={PASSWORD}"

    @property
    def process(self):
        return self.sentinels[-1].process

    @property
    def primary(self):
        _, port = self.sentinels[-1].client.sentinel_get_master_addr_by_name(SERVICE)
        return self.servers[int(port) - 6379]

    def start(self):
        for server in self.servers:
            self.start_server(server, None if server is self.servers[0] else self.servers[0])
        eventually(lambda: self._has_replicas(self.servers[0]), 30)
        for sentinel in self.sentinels:
            settings = {"monitor": f"{self.host.address} 6379 2", "auth-pass": PASSWORD}
            settings |= {"down-after-milliseconds": 1000, "failover-timeout": 3000}
            path = pathlib.Path(self._folder, f"sentinel{sentinel.port}.conf")
            path.write_text("".join(f"sentinel {k} {SERVICE} {v}\n" for k, v in settings.items()))
            sentinel.run(path, "--sentinel")

    def start_server(self, server, primary):
        options = ["--masterauth", PASSWORD, "--min-replicas-to-write", "1"]
        options += ["--repl-diskless-sync-delay", "0", "--dbfilename", f"{server.port}.rdb"]
        pathlib.Path(self._folder, f"{server.port}.rdb").unlink(missing_ok=True)
        following = ["--replicaof", self.host.address, str(primary.port)] if primary else []
        server.start(*options, *following)

    def is_whole(self):
        """Whether it could fail over now."""
        with contextlib.suppress(valkey.ValkeyError):
            views = [each.client.sentinel_master(SERVICE) for each in self.sentinels]
            replicas = self.sentinels[-1].client.sentinel_slaves(SERVICE)
            return (
                {(v["port"], v["flags"], v["num-other-sentinels"]) for v in views}
                == {(self.primary.port, "master", 2)}
                and [each["flags"] for each in replicas] == ["slave"] * 2
                and self._has_replicas(self.primary)
            )
        return False

    def await_successor(self, old):
        eventually(lambda: self.primary is not old, 90)

    def kill(self):
        for each in *self.sentinels, *self.servers:
            each.kill()

    def _has_replicas(self, server):
        info = server.client.info("replication")
        return [info.get(f"slave{n}", {}).get("state") for n in range(2)] == ["online"] * 2
