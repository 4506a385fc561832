"""`KVEndpoint`: checks arguments, and hands a cache's shards and block tables to `handoff`."""

import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from tensorferry.arguments import seconds
from tensorferry.cuda import lanes
from tensorferry.handoff.connections import Contents, NetworkSettings
from tensorferry.handoff.endpoint import Endpoint
from tensorferry.handoff.handles import Incoming, Offer
from tensorferry.handoff.messages import Selection
from tensorferry.handoff.tickets import check_one_for_each_rank, seal, unseal_all
from tensorferry.kv.cache import Cache, grouped
from tensorferry.kv.compatibility import check_peer, encode
from tensorferry.kv.groups import Groups
from tensorferry.kv.link import Link
from tensorferry.kv.selection import select
from tensorferry.lifetime import Closing, Origin
from tensorferry.limits import naming_limits
from tensorferry.net.address import check as check_address
from tensorferry.net.address import check_advertise
from tensorferry.net.auth import Token
from tensorferry.net.reconnect import Reconnector
from tensorferry.transfer.memory import Memory
from tensorferry.transfer.rdma.nics import NicOptions
from tensorferry.transfer.transports import check_demand


class KVEndpoint(Closing):
    """Sends and receives the blocks of one cache, or of a dict of groups. Thread-safe.

    In every call, `block_ids` is the request's block table from token 0, or a dict with one for
    each group. The call concerns tokens [start, num_tokens), and `digest` must be equal on both
    sides. On a GPU, a transfer comes after the work queued so far on `stream`, or else on the
    framework's current stream.
    """

    @naming_limits
    def __init__(
        self,
        cache: Cache | Mapping[str, Cache],
        *,
        listen: str | os.PathLike[str] = "127.0.0.1:0",
        advertise: str | os.PathLike[str] | None = None,
        token: str | bytes | None = None,
        model: str | None = None,
        transport: str | None = None,
        nics: Sequence[str] | None = None,
        gid_index: int | None = None,
    ) -> None:
        if not isinstance(model, str | None):
            raise TypeError(f"model must be a name or None, not {type(model).__name__}.")
        listen = check_address(listen, "listen", any_port=True)
        advertise = check_advertise(advertise)
        nic_options = NicOptions.of(nics, gid_index)
        memory = grouped(cache)
        if memory.regions.device is not None:
            lanes.prepare(memory.regions.device)
        self.cache = cache
        self._groups = memory.groups
        self._unwritable = memory.unwritable
        self._token = Token(token)
        settings = NetworkSettings(
            self._token, listen, advertise, check_demand(transport), nic_options
        )
        contents = _contents(memory.groups, model)
        self._reconnector = Reconnector(
            functools.partial(_open, weakref.ref(self), Origin(), memory, contents, settings),
            lambda: ValueError("This endpoint is closed."),
        )
        self._reconnector.get()

    def __repr__(self) -> str:
        if self._reconnector.closed:
            return "<closed KVEndpoint>"
        opened = self._reconnector.ready()  # A forked child has none until its first call.
        return f"<KVEndpoint at {opened.address!r}>" if opened else "<KVEndpoint>"

    @property
    def address(self) -> str:
        """What peers pass to `connect`."""
        return self._endpoint.address

    @property
    def issuer(self) -> str:
        """What `make_ticket` needs in order to make tickets for this endpoint's offers."""
        return seal(self._endpoint.issuer, self._token)

    def connect(self, addresses: Sequence[str]) -> Link:
        """A link to a decode worker, given one address for each of its ranks."""
        return Link(lambda: self._endpoint, self._groups, addresses)

    def expect(
        self,
        request_id: str,
        block_ids: Any,
        num_tokens: int,
        *,
        start: int = 0,
        digest: str | bytes | None = None,
        stream: object = None,
    ) -> Incoming:
        """Receive what senders write under this id, before or after this call."""
        selection = self._destination(request_id, block_ids, num_tokens, start, digest, stream)
        return Incoming(self._endpoint.expect(selection, stream), self, self._groups.layer_number)

    def offer(
        self,
        request_id: str,
        block_ids: Any,
        num_tokens: int,
        *,
        start: int = 0,
        ttl: float | None = 60,
        digest: str | bytes | None = None,
        ticket: str | None = None,
        stream: object = None,
    ) -> Offer:
        """Let any decode worker fetch these blocks. Do not change them until the offer is done.

        `ticket` is one that `make_ticket` made ahead of this call.
        """
        selection = select(self._groups, request_id, block_ids, num_tokens, start, digest, stream)
        ttl = seconds("ttl", ttl)
        endpoint = self._endpoint
        if ticket is None:
            issued = endpoint.issuer.issue(request_id, early=False)
        else:
            [issued] = unseal_all([ticket], self._token)
            if (issued.incarnation, issued.request) != (endpoint.issuer.incarnation, request_id):
                raise ValueError(f"This ticket is not this endpoint's for request {request_id!r}.")
        text = seal(issued, self._token)
        return Offer(endpoint.offer(issued.offer, selection, ttl, stream), self, text)

    def fetch(
        self,
        tickets: Sequence[str],
        block_ids: Any,
        num_tokens: int,
        *,
        start: int = 0,
        digest: str | bytes | None = None,
        stream: object = None,
    ) -> Incoming:
        """Receive an offer, given one ticket from each prefill rank. Never waits."""
        opened = unseal_all(tickets, self._token)
        check_one_for_each_rank(opened)
        selection = self._destination(
            opened[0].request, block_ids, num_tokens, start, digest, stream
        )
        needed = [t for t in opened if self._groups.is_served_by(t.rank)]
        unneeded = [ticket for ticket in opened if ticket not in needed]
        return Incoming(
            self._endpoint.fetch(needed, unneeded, selection, stream),
            self,
            self._groups.layer_number,
        )

    def release(self, tickets: Sequence[str]) -> None:
        """Tell the prefill ranks that this rank will not fetch. Never waits."""
        opened = unseal_all(tickets, self._token)
        self._endpoint.release(opened)

    def renew(self, tickets: Sequence[str]) -> None:
        """Start the ttl of each offer afresh. Never waits."""
        opened = unseal_all(tickets, self._token)
        self._endpoint.renew(opened)

    def close(self) -> None:
        """End every transfer with Aborted. Afterwards nothing reads or writes the blocks."""
        if endpoint := self._reconnector.current:
            endpoint.close()  # While it is still current, so that a second caller waits too.
        self._reconnector.close()

    @property
    def _endpoint(self) -> Endpoint:
        return self._reconnector.get()

    def _destination(
        self,
        request_id: str,
        block_ids: Any,
        num_tokens: int,
        start: int,
        digest: Any,
        stream: object,
    ) -> Selection:
        if self._unwritable:
            raise ValueError(f"This cache cannot receive, because {self._unwritable}.")
        return select(
            self._groups, request_id, block_ids, num_tokens, start, digest, stream, to_write=True
        )


def _contents(groups: Groups, model: str | None) -> Contents:
    return Contents(
        groups.rank,
        groups.shards(),
        len(groups.geometries),
        model,
        encode(groups.geometries),
        functools.partial(check_peer, groups, model),
    )


def _open(
    owner: "weakref.ref[KVEndpoint]",
    origin: Origin,
    memory: Memory,
    contents: Contents,
    settings: NetworkSettings,
) -> Endpoint:
    """An endpoint that closes once nothing refers to its owner. A forked child's is a new peer."""
    endpoint = Endpoint(
        memory, contents, settings if origin.is_here() else settings.on_a_free_port()
    )
    weakref.finalize(owner(), endpoint.close_soon)
    return endpoint
