import pytest

from tests.handoff.sides import Side, Spec, join


@pytest.fixture
def here(closing):
    return lambda *args, **options: closing(Side(Spec(*args, **options)))


@pytest.fixture
def there(spawn):
    return lambda *args, **options: spawn(Side, Spec(*args, **options))


@pytest.fixture
def pair(here, there, transport):
    """Prefill in another process, connected to decode in this one."""
    return join(there(transport), here(transport))
