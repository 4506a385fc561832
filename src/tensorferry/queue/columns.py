"""The forms that a put's columns take, and each one as a sequence of its rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorferry.arguments import refusal
from tensorferry.tensors.frameworks import framework_of
from tensorferry.tensors.kinds import check_storable, is_nested
from tensorferry.tensors.known_classes import OTHER_KINDS


def as_columns(columns: Any) -> dict[Any, Any]:
    """Each is a list, a tuple, a range, or a tensor whose first axis is the rows."""
    if not isinstance(columns, Mapping):
        raise TypeError(f"Expected a dict of columns by field, not {type(columns).__name__}.")
    return {field: _as_rows(field, column) for field, column in columns.items()}


def _as_rows(field: Any, column: Any) -> Any:
    if is_nested(column):
        return column.unbind()
    if type(column) is np.ndarray and column.ndim and column.dtype.kind in OTHER_KINDS:
        return list(column)
    if type(column).__module__.startswith("tensordict.") and len(getattr(column, "batch_size", ())):
        return column.tolist() if getattr(column, "_is_non_tensor", False) else column.unbind(0)
    try:
        check_storable(column)  # Its rows may be scalars, which would not show what is lost.
    except TypeError as error:
        raise refusal(f"Column {field!r}", error) from None
    if isinstance(column, list | tuple | range) or (framework_of(column) and len(column.shape)):
        return column
    raise TypeError(
        f"Column {field!r} must be a list with an entry for each row, or a tensor whose first "
        f"axis is the rows, not a single {type(column).__name__}."
    )
