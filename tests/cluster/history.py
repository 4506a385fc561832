"""Whether the calls on one key could have happened one at a time, each while it was under way."""

import math
from typing import NamedTuple


class Event(NamedTuple):
    """`value` is what was set or read, or None; for a delete, whether the key was present.

    A change that failed has no `end`: it may take effect at any later time, or never.
    """

    call: str
    value: object
    start: float
    end: float = math.inf


def _after(state, event):
    """The states that the key can be in after this event. None is absent."""
    if event.call == "set":
        return [event.value]
    if event.end == math.inf:
        return [None]
    if event.call == "delete":
        return [None] if event.value == (state is not None) else []
    if event.value != state:
        return []
    return [state if event.call == "get" else None]


def is_linearizable(events):
    """Follows every possibility: a state, and the calls under way that have taken effect."""
    read = {event.value for event in events if event.call in ("get", "pop")}
    moments = [(e.start, 0, n) for n, e in enumerate(events)]
    moments += [(e.end, 1, n) for n, e in enumerate(events) if e.end < math.inf]
    possible, running = {(None, frozenset())}, set()
    for _, is_end, number in sorted(moments):
        if not is_end:
            running.add(number)
            continue
        seen, todo, possible = set(possible), list(possible), set()
        while todo:
            state, done = todo.pop()
            if number in done:
                possible.add((state, done - {number}))
                continue
            alike = set()  # Of failed changes that no read tells apart, the first stands for all.
            for other in sorted(running - done):
                event = events[other]
                if event.end == math.inf and not (event.call == "set" and event.value in read):
                    if (event.call == "set") in alike:
                        continue
                    alike.add(event.call == "set")
                for step in {(new, done | {other}) for new in _after(state, event)} - seen:
                    seen.add(step)
                    todo.append(step)
        running.remove(number)
    return bool(possible)
