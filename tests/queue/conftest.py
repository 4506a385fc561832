import itertools

import pytest

from tensorferry import Queue, Store
from tests.store.conftest import embedded, serve, transport  # noqa: F401

_numbers = itertools.count()


@pytest.fixture(scope="package")
def node():
    with Store(capacity="256MiB") as store:
        yield store


@pytest.fixture
def store(node, transport, closing):  # noqa: F811
    return closing(Store(node.address, transport=transport))


@pytest.fixture
def make(store):
    """Makes a queue with a name of its own on the shared node, and deletes it afterwards."""
    names = []

    def make(tasks=("t",), **options):
        names.append(f"queue-{next(_numbers)}")
        return Queue(store, names[-1], tasks=tasks, **options)

    yield make
    for name in names:
        Queue(store, name, tasks=None if name in store.stats()["queues"] else ["t"]).delete()


@pytest.fixture
def queue(make):
    return make()
