"""A node on each chosen Ray node, which Ray restarts, and its `Store` for each task and actor."""

import contextlib
import functools
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray
import xxhash
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorferry.arguments import integer, path
from tensorferry.errors import TensorferryError, Unavailable
from tensorferry.net.address import join
from tensorferry.net.auth import Token
from tensorferry.net.dial import probe
from tensorferry.net.reactor import log
from tensorferry.node.cluster.directory import Server
from tensorferry.store.client import Store
from tensorferry.store.embedded import EmbeddedNode, Start
from tensorferry.store.protocol import check_sizes

__all__ = ["local_store", "start", "stop"]

_RESTART_SECONDS = 60
_HEAD = "node:__internal_head__"  # A resource that only Ray's head has.
_ROSTER = "tensorferry-roster"
_actors: dict[str, Any] = {}  # By job and Ray node. An actor ends with the last handle to it.
_rosters: dict[str, Any] = {}  # By job, if it has left Ray nodes out.

_RayNode = dict[str, Any]  # An entry of `ray.nodes()`.


def start(
    directory: str,
    *,
    capacity: float | str = "1GiB",
    dir: str | os.PathLike[str] | None = None,
    disk_capacity: float | str | None = None,
    port: int = 0,
    token: str | bytes | None = None,
    hosts: Callable[[_RayNode], object] | None = None,
) -> list[str]:
    """Start a node on each Ray node that lacks one, and return all of their addresses.

    `hosts` says of each entry of `ray.nodes()` whether it is to have one. By default all are,
    but for a head with no CPUs.
    They end with `stop`, or unflushed with this process. Each has a folder of its own within `dir`.
    """
    Server(directory)
    memory, limit = check_sizes(capacity, dir, disk_capacity)
    if dir is not None:
        path("dir", dir)  # Each host expands it for itself.
    port, key = integer("port", port, 0, 65535), Token(token)
    if hosts is not None and not callable(hosts):
        raise TypeError(f"hosts must be a function of an entry of ray.nodes(), not {hosts!r}.")
    if not ray.is_initialized():
        raise ValueError("Call ray.init() first.")
    job, alive = ray.get_runtime_context().get_job_id(), [n for n in ray.nodes() if n["Alive"]]
    wanted = _choose(alive, hosts)
    actors, on_host, serving, left_out = {}, Counter[str](), [], []
    for node in alive:
        identity, host = node["NodeID"], node["NodeManagerAddress"]
        on_host[host] += 1
        place = f"{job} {identity}"
        if identity not in wanted and place not in _actors:
            left_out.append(identity)
            continue
        serving.append(identity)
        if place in _actors:
            actors[place] = _actors[place]
            continue
        there = _on(identity)
        # The port is chosen once, so that clients find a restarted node where it was.
        chosen = port or ray.remote(_free_port).options(**there).remote(host)
        name = f"{host}-{on_host[host]}"
        folder = None if dir is None else (os.fsdecode(dir), name)
        actors[place] = (
            ray.remote(_NodeActor)
            .options(name=_name(identity), max_restarts=-1, **there)
            .remote(directory, host, chosen, memory, folder, limit, token)
        )
    try:
        outcomes = ray.get([actor.describe.remote() for actor in actors.values()])
        addresses = [_accepted(outcome)[0] for outcome in outcomes]
        for address in addresses:  # Hosts with different tokens would fail only much later.
            probe(address, key)
        if left_out and job not in _rosters:
            here = _on(ray.get_runtime_context().get_node_id())
            _rosters[job] = ray.remote(_Roster).options(name=_ROSTER, **here).remote()
        if job in _rosters:
            ray.get(_rosters[job].update.remote(serving, left_out))
    except BaseException:
        _end([actor for place, actor in actors.items() if place not in _actors])
        raise
    _actors.clear()
    _actors.update(actors)
    return addresses


def local_store() -> Store:
    """This process's client of the node on its own Ray node. It is shared, so do not close it.

    On a Ray node that `start` left out, it is a client of another's node.
    """
    own = ray.get_runtime_context().get_node_id()
    actor = _find(_name(own))
    if not actor and (roster := _find(_ROSTER)):
        with contextlib.suppress(ray.exceptions.RayError):  # `stop` has just ended it.
            others = ray.get(roster.nodes_for.remote(own), timeout=_RESTART_SECONDS)
            actor = next(filter(None, (_find(_name(other)) for other in others)), None)
    if not actor:
        raise Unavailable(
            "This Ray node has no store. Call tensorferry.integrations.ray.start in the driver, "
            "and again whenever Ray gains nodes."
        )
    return _connect(actor)


def stop() -> None:
    """Flush and stop the nodes that this process started."""
    actors, rosters = list(_actors.values()), dict(_rosters)
    _actors.clear()
    _rosters.clear()
    if not ray.is_initialized():
        return
    if roster := rosters.get(ray.get_runtime_context().get_job_id()):
        ray.kill(roster)
    if failure := _end(actors):
        raise failure


def _choose(alive: list[_RayNode], hosts: Callable[[_RayNode], object] | None) -> set[str]:
    if hosts is None:
        # Ray advises keeping such a head free. While it is alone, though, there is no other place.
        chosen = [node for node in alive if not _is_head_without_cpus(node)] or alive
    elif not (chosen := list(filter(hosts, alive))):
        raise ValueError(f"hosts chose none of Ray's {len(alive)} live nodes.")
    return {node["NodeID"] for node in chosen}


def _is_head_without_cpus(node: _RayNode) -> bool:
    return _HEAD in node["Resources"] and not node["Resources"].get("CPU")


def _on(identity: str) -> dict[str, Any]:
    strategy = NodeAffinitySchedulingStrategy(identity, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


def _find(name: str) -> Any:
    try:
        return ray.get_actor(name)
    except ValueError:
        return None


def _name(identity: str) -> str:
    return f"tensorferry-{identity}"


@functools.lru_cache(maxsize=1)
def _connect(actor: Any) -> Store:
    asked = actor.describe.options(max_task_retries=-1).remote()
    try:
        outcome = ray.get(asked, timeout=_RESTART_SECONDS)
    except ray.exceptions.RayError as error:
        raise Unavailable(f"This Ray node's store is not running: {error}") from error
    address, token = _accepted(outcome)
    return Store(address, token=token)


def _accepted(outcome: tuple[str, Any] | TensorferryError) -> tuple[str, Any]:
    if isinstance(outcome, TensorferryError):
        raise outcome
    return outcome


def _end(actors: list[Any]) -> TensorferryError | None:
    failure = None
    for actor, stopped in [(actor, actor.stop.remote()) for actor in actors]:
        with contextlib.suppress(ray.exceptions.RayError):  # Its Ray node has gone.
            failure = ray.get(stopped) or failure
        ray.kill(actor)
    return failure


def _free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as server:
        return int(server.getsockname()[1])


class _Roster:
    """The actor that tells a Ray node which was left out from one that `start` has yet to see."""

    def __init__(self) -> None:
        self.update([], [])

    def update(self, serving: list[str], left_out: list[str]) -> None:
        self._serving, self._left_out = serving, set(left_out)

    def nodes_for(self, identity: str) -> list[str]:
        """In an order that spreads such Ray nodes evenly, and keeps each where it is."""
        serving = self._serving if identity in self._left_out else []
        return sorted(
            serving, key=lambda other: xxhash.xxh64_intdigest((identity + other).encode())
        )


class _NodeActor:
    """The actor that owns a node. If either dies so does the other, and Ray restarts both."""

    def __init__(
        self,
        directory: str,
        host: str,
        port: int,
        capacity: int,
        within: tuple[str, str] | None,
        disk_capacity: int | None,
        token: str | bytes | None,
    ) -> None:
        self._token, self._stopping = token, False
        self._node: EmbeddedNode | TensorferryError
        listen = join(host, port)
        folder = os.fsencode(os.path.join(path("dir", within[0]), within[1])) if within else None
        try:
            settings = Start(
                Token(token).reveal(), capacity, folder, disk_capacity, listen, directory
            )
            self._node = EmbeddedNode(settings)
        except TensorferryError as error:
            self._node = error
            if ray.get_runtime_context().was_current_actor_reconstructed:
                # The last node may still be flushing, or the directory may be down.
                log.warning("Cannot restart the node yet: %s", error)
                time.sleep(1)
                os._exit(1)
        else:
            threading.Thread(target=self._exit_with, args=[self._node], daemon=True).start()

    def describe(self) -> tuple[str, str | bytes | None] | TensorferryError:
        node = self._node
        return node if isinstance(node, TensorferryError) else (node.address, self._token)

    def stop(self) -> TensorferryError | None:
        self._stopping = True
        try:
            if isinstance(self._node, EmbeddedNode):
                self._node.stop()
        except TensorferryError as error:
            return error
        return None

    def _exit_with(self, node: EmbeddedNode) -> None:
        node.process.wait()
        if not self._stopping:
            os._exit(1)
