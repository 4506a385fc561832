"""The node's native parser serves a request as msgspec reads it, or else leaves it unread."""

import contextlib
import select
import socket
import threading
import time

import msgspec

from tensorferry import _native
from tensorferry.net.wire import Inbox
from tensorferry.node.arena import Arena
from tensorferry.node.owners import Owner
from tensorferry.store.protocol import Delete, Put, Reply

HELD = ["a", "b", "k" * 300]  # With versions from 1.


def seeds():
    requests = [
        Put(1, ["a"], [b"x"], None, False),
        Put(1 << 40, ["c", "k" * 40, "c"], [b"x", b"y" * 300, b"z"], 5.0, True),
        Put(300, list(map(str, range(20))), [b"x"] * 20, 0.0, False),
        Delete(70_000, [*HELD, "a"], None),
        Delete(200, ["b"], 2),
    ]
    return list(map(msgspec.msgpack.encode, requests))


def check(data):
    """Returns whether it was served as the body of a frame."""
    _serve(data)
    return _serve(len(data).to_bytes(4, "little") + data)


def _serve(data):
    arena = Arena(1 << 16, list)
    arena.index.extend(0, 1 << 16)
    held = arena.index.reserve(HELD, [1] * len(HELD))
    arena.publish(held, arena.new_versions(len(HELD)), 0, False)
    values, reported = dict.fromkeys(HELD, b"\0"), []
    versions = {key: 1 + n for n, key in enumerate(HELD)}
    client, node = socket.socketpair()
    with client, node, select.epoll() as epoll:
        epoll.register(node, select.EPOLLIN)
        client.sendall(data)
        server = _native.ChangeServer(arena.index, epoll.fileno(), threading.RLock())
        clients = {node.fileno(): (bytearray(), bytearray(), Owner())}
        before = time.time_ns()
        server.poll(0, clients, lambda *put: reported.append(put), True, reported.append)
        after, unread = time.time_ns(), _waiting(node)
        replies = Inbox(Reply).add(_waiting(client))
    assert data.endswith(unread)
    inbox = Inbox(Put | Delete)
    requests = inbox.add(data[: len(data) - len(unread)])
    for request, reply, report in zip(requests, replies, reported, strict=True):
        if isinstance(request, Delete):
            assert (reply, report) == (Reply(request.id, [len({*request.keys})]), request.keys)
            for key in {*request.keys}:
                assert request.version in (None, versions.get(key, request.version))
                del values[key]
        else:
            keys, expires, cache = report
            assert (reply, keys, cache) == (Reply(request.id), request.keys, request.cache)
            if request.ttl is None:
                assert not expires
            else:
                assert before <= expires - int(request.ttl * 1e9) <= after
            assert all(request.values)
            assert request.copies == 1
            values |= zip(request.keys, request.values, strict=True)
            versions.clear()
    records = {key: arena.find(key) for key in arena.index.keys("")}
    assert {key: bytes(arena.view(r.offset, r.nbytes)) for key, r in records.items()} == values
    assert not inbox.rest
    return bool(requests)


def _waiting(connection):
    with contextlib.suppress(BlockingIOError):
        return connection.recv(1 << 20, socket.MSG_DONTWAIT)
    return b""
