"""An operator's calls to a node of a cluster."""

from tensorferry.errors import Unavailable
from tensorferry.store import protocol
from tensorferry.store.requests import next_id
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps


def drain_state(session: Session, is_on: bool) -> Steps[tuple[int, int, list[str]]]:
    """Start or end draining. Returns the plain values left, their bytes, and the node's queues."""
    _require_cluster(session)
    reply = yield protocol.Drain(next_id(), is_on)
    return reply.numbers[0], reply.numbers[1], reply.keys


def forget_node(session: Session, node: str) -> Steps[list[str]]:
    """Returns the ids of the dead nodes that had this id or address."""
    _require_cluster(session)
    ids: list[str] = (yield protocol.Forget(next_id(), protocol.check_key(node))).keys
    return ids


def _require_cluster(session: Session) -> None:
    if session.alone:
        raise Unavailable(f"The node at {session.target.address} is in no cluster.")
