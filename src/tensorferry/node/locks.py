"""Named locks of a node that is in no cluster. A cluster's are in its directory."""

import itertools

_EXCLUSIVE = -1


class LockTable:
    def __init__(self) -> None:
        self._holders: dict[str, int] = {}  # How many share each, or _EXCLUSIVE.

    def take(self, names: list[str], shared: bool, limit: int) -> list[int]:
        """The places of the first `limit` names that were free."""

        def took(place: int) -> bool:
            holders = self._holders.get(names[place], 0)
            if holders == _EXCLUSIVE or (holders and not shared):
                return False
            self._holders[names[place]] = holders + 1 if shared else _EXCLUSIVE
            return True

        return list(itertools.islice(filter(took, range(len(names))), limit))

    def release(self, names: list[str]) -> None:
        for name in names:
            if (holders := self._holders.pop(name)) > 1:
                self._holders[name] = holders - 1
