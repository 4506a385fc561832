"""`register`: which classes a value may hold, and the plain *state* that each is stored as.

A stored name is only ever looked up here. Nothing is imported by it.
"""

import dataclasses
import enum
import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tensorferry.errors import Corrupt, TensorferryError, Unavailable
from tensorferry.lifetime import PerProcess
from tensorferry.tensors import known_classes
from tensorferry.tensors.dlpack import is_plain_torch
from tensorferry.tensors.format import MAPPINGS, SEQUENCES, StoredClass

_C = TypeVar("_C", bound=type)
_MAX_NAME_LENGTH = 256
_BUILT_IN = {type(None), bool, int, float, complex, str, bytes, np.ndarray, *SEQUENCES, *MAPPINGS}

_by_class: dict[type, StoredClass] = {}
_by_name: dict[str, tuple[type, StoredClass]] = {}
_lock = PerProcess(threading.Lock)


def register(
    cls: _C,
    name: str | None = None,
    pack: Callable[[Any], Any] | None = None,
    unpack: Callable[[Any], Any] | None = None,
) -> _C:
    """Let this process store and read values of exactly this class. It can decorate the class.

    `pack` turns one into any store value, and `unpack` turns that back. A dataclass, a named tuple
    or an enum needs neither. Readers find the class by `name`, by default its module and its name.
    """
    if not isinstance(cls, type):
        raise TypeError(f"Expected a class, not a {type(cls).__name__}.")
    if cls in _BUILT_IN or issubclass(cls, np.generic) or is_plain_torch(cls):
        raise ValueError(f"A {cls.__name__} is stored as it is, so it cannot be registered.")
    name = _full_name(cls) if name is None else name
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}.")
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()) or name[0] == ".":
        raise ValueError(
            f"name must be 1 to {_MAX_NAME_LENGTH} printable characters that do not start with a "
            f"dot, unlike {name[:40]!r}."
        )
    if pack is None and unpack is None:
        if not (usual := _usual_functions(cls)):
            raise TypeError(
                f"{cls.__name__} needs pack and unpack. Only a dataclass that is no container, a "
                "named tuple or an enum does without."
            )
        pack, unpack = usual
    if not (callable(pack) and callable(unpack)):
        raise TypeError("pack and unpack must both be functions, or both be left out.")
    stored = StoredClass(str.__str__(name), pack, unpack)
    with _lock.mine():
        # A notebook or a reload defines the same class anew.
        if name in _by_name and (owner := _full_name(_by_name[name][0])) != _full_name(cls):
            raise ValueError(f"The name {name!r} is registered for {owner}. Give another.")
        _by_class[cls], _by_name[stored.name] = stored, (cls, stored)
    return cls


def class_of(value: Any) -> StoredClass | None:
    """None unless it is stored as an instance."""
    return _by_class.get(type(value)) or known_classes.class_of(value)


def build(name: str, state: Any) -> Any:
    """The instance that has this state. What a user's own `unpack` raises is passed on."""
    if name in _by_name:
        return _by_name[name][1].unpack(state)
    if name in known_classes.BY_NAME:
        try:
            return known_classes.BY_NAME[name].unpack(state)
        except (TensorferryError, MemoryError):
            raise
        except Exception as error:  # Each library has its own ways to refuse its arguments.
            raise Corrupt(f"A stored {name[1:]} is malformed: {error!r}.") from error
    remedy = (
        "Upgrade tensorferry."
        if name.startswith(".")
        else f"Call tensorferry.register(cls, name={name!r}) first, as its writer did."
    )
    raise Unavailable(
        f"The value holds a {name!r}, which this process has not registered. {remedy}"
    )


def remedy(cls: type) -> str:
    """The call that would let its instances be stored."""
    return f"register({cls.__name__}{'' if _usual_functions(cls) else ', pack=..., unpack=...'})"


def _full_name(cls: type) -> str:
    """multiprocessing gives the main script another name in its children."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"


def _usual_functions(cls: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]] | None:
    if issubclass(cls, enum.Enum):
        return operator.attrgetter("value"), cls
    if issubclass(cls, tuple) and hasattr(cls, "_asdict"):
        return cls._asdict, lambda fields: cls(**fields)
    if _BUILT_IN.isdisjoint(cls.__mro__) and dataclasses.is_dataclass(cls):
        return _attributes_of, functools.partial(_with_attributes, cls)
    return None


def _attributes_of(value: Any) -> dict[str, Any]:
    """With those that are not fields, such as `__post_init__` may set."""
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


def _with_attributes(cls: Any, state: Any) -> Any:
    """`__init__` has run once already, in the writer. A field that is new has its default."""
    if type(state) is not dict:
        raise TypeError(f"A {cls.__name__} was stored with a pack of its own. Give its unpack.")
    value, others = object.__new__(cls), dict(state)
    for field in dataclasses.fields(cls):
        if field.name in others:
            object.__setattr__(value, field.name, others.pop(field.name))
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default_factory())
        elif field.init:
            raise TypeError(f"A stored {cls.__name__} lacks {field.name!r}, which has no default.")
    if others and not hasattr(value, "__dict__"):
        raise TypeError(f"A stored {cls.__name__} has {list(others)}, which this class lacks.")
    getattr(value, "__dict__", {}).update(others)
    return value
