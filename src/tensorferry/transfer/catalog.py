"""Plans the copy from a set of named tensors, each stored in boxes, to a caller's own. No I/O.

A model has many tensors but few shapes, so the work is done for each shape, on arrays.
"""

from typing import NamedTuple

import numpy as np

from tensorferry.errors import LayoutMismatch, Missing
from tensorferry.tensors.aliasing import sharing_memory
from tensorferry.tensors.shard import Box, intersection
from tensorferry.tensors.sharded import Axes
from tensorferry.tensors.survey import Form, Survey, groups_of
from tensorferry.transfer.plan import Numbers

_MEMBER_BITS = 32


class Family(NamedTuple):
    """Tensors of one dtype and shape that are stored in the same boxes, which tile each."""

    dtype: str
    shape: Axes
    boxes: list[Box]


class Move(NamedTuple):
    """One box of several members of a family, which goes to as many entries of one form."""

    family: int
    part: int  # Which of the family's boxes it lies in.
    box: Box
    members: Numbers
    entries: Numbers
    form: Form


class _Planned(NamedTuple):
    names: list[str]
    forms: list[Form]
    form_of: Numbers
    addresses: Numbers
    moves: list[Move]


class Catalog:
    """It remembers its last plan, since an engine loads each version into the same tensors."""

    def __init__(self) -> None:
        self.families: list[Family] = []
        self.numbers: dict[str, int] = {}  # Tied names have the same one.
        self._last: _Planned | None = None

    def add(self, family: Family, names: list[str], members: Numbers) -> None:
        numbers = (members + (len(self.families) << _MEMBER_BITS)).tolist()
        self.numbers.update(zip(names, numbers, strict=True))
        self.families.append(family)

    def find(self, name: str) -> tuple[int, int]:
        """The tensor's family, and its place among the members."""
        return divmod(self.numbers[name], 1 << _MEMBER_BITS)

    def plan(self, survey: Survey, title: str) -> list[Move]:
        """It raises unless every entry can be filled. `title` names the tensors in errors."""
        last = self._last
        if last and survey.is_like(*last[:3]) and np.array_equal(survey.addresses, last.addresses):
            return last.moves
        try:
            numbers = np.array(list(map(self.numbers.__getitem__, survey.names)), np.int64)
        except KeyError as error:
            others = len(set(survey.names) - self.numbers.keys()) - 1
            more = f", nor {others:,} more of these names" if others else ""
            raise Missing(f"{title} has no tensor {error.args[0]!r}{more}.") from None
        families, members = np.divmod(numbers, 1 << _MEMBER_BITS)
        labels = families * len(survey.forms) + survey.form_of
        labels[_repeats(survey, numbers, title)] = -1
        moves = []
        for label, entries in groups_of(labels):
            if label < 0:
                continue
            number, form = label // len(survey.forms), survey.forms[label % len(survey.forms)]
            family = self.families[number]
            if (form.dtype, form.shape) != family[:2]:
                raise LayoutMismatch(
                    f"{title} has {survey.names[entries[0]]!r} as {family.dtype} of shape "
                    f"{family.shape}, but its destination is {form.dtype} of shape {form.shape}."
                )
            entries = entries[np.argsort(members[entries], kind="stable")]
            chosen = members[entries]
            for part, stored in enumerate(family.boxes):
                if (box := intersection(stored, form.box)) is not None:
                    moves.append(Move(number, part, box, chosen, entries, form))
        if len(survey.names) > 1:
            self._last = _Planned(
                survey.names, survey.forms, survey.form_of, survey.addresses, moves
            )
        return moves


def _repeats(survey: Survey, numbers: Numbers, title: str) -> list[int]:
    """Entries that are another one again, as tied weights are. Any other overlap is an error."""
    repeats = []
    for a, b in sharing_memory(survey):
        if any(each[a] != each[b] for each in (numbers, survey.form_of, survey.addresses)):
            first, second = (survey.names[entry] for entry in sorted((a, b)))
            raise ValueError(
                f"The destinations of {first!r} and {second!r} overlap in memory. Only tensors "
                f"that {title} has as one may share a destination: leave one of them out."
            )
        repeats.append(max(a, b))
    return repeats
