"""docs/api.md lists all that is public, with its true arguments, and nothing else."""

import inspect
import re

import pytest

import tensorferry
import tensorferry.cuda
from tests.support import ROOT

PAGE = (ROOT / "docs/api.md").read_text()
EXPORTED = {
    name: getattr(module, name)
    for module in (tensorferry, tensorferry.cuda)
    for name in module.__all__
}
ERRORS = {n for n, each in EXPORTED.items() if Exception in getattr(each, "__mro__", ())}


def documented():
    """Each name's arguments or None, and its members' likewise."""
    entries = {}
    for block in re.findall(r"^```py\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        for line in filter(None, block.splitlines()):
            line = re.split(" -> |  # ", line)[0]
            if line[0] != " ":
                name, arguments = re.fullmatch(r"(\w+)(\(.*\))?", line).groups("")
                entries[name] = arguments, (members := {})
            else:
                members |= re.findall(r" \.(\w+)(\(.*\))?", line)
    return entries


def arguments_of(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"').replace("Ellipsis", "...")


def methods_of(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tensorferry")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    return {n: arguments_of(getattr(kind, n)) for n in names if callable(getattr(kind, n))}


def test_the_page_has_just_the_exported_names():
    assert documented().keys() == EXPORTED.keys() - ERRORS
    assert all(f"`{name}`" in PAGE for name in ERRORS)


@pytest.mark.parametrize("name", documented())
def test_arguments_are_as_documented(name):
    (arguments, members), thing = documented()[name], EXPORTED[name]
    if arguments:
        assert arguments_of(thing) == arguments
    if inspect.isclass(thing):
        assert methods_of(thing) == {member: each for member, each in members.items() if each}


def test_aio_has_the_same_calls(closing):
    store = closing(tensorferry.Store())
    queue = closing(tensorferry.Queue(store, "name", tasks=["task"]))
    for blocking, more in (store, {"contains": "(key)"}), (queue, {}):
        calls = methods_of(type(blocking)) | more
        del calls["close"]
        calls.pop("restore", None)  # It makes a queue, as the constructor does.
        assert methods_of(type(blocking.aio)) == calls
