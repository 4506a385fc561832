import pytest

from tensorferry import WeightSync
from tests.store.conftest import embedded, serve, store, transport  # noqa: F401


@pytest.fixture
def sync(store):  # noqa: F811
    return WeightSync(store, "policy")
