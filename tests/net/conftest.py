import pytest

from tensorferry import Store
from tests.handoff.sides import Side, Spec
from tests.net import certificates


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    ca = certificates.make(folder, "ca")
    return {
        "ca": ca,
        "issued": certificates.make(folder, "issued", ca),
        "stranger": certificates.make(folder, "stranger"),
    }


@pytest.fixture
def tls(files, monkeypatch):
    """Turns it on. Call it to choose other files, or with none to turn it off."""
    certificates.use(monkeypatch, *files["issued"], files["ca"][0])
    return lambda *paths, **named: certificates.use(monkeypatch, *paths, **named)


@pytest.fixture
def here(closing):
    return lambda *args, **options: closing(Side(Spec(*args, **options)))


@pytest.fixture(scope="module")
def node(files):
    with pytest.MonkeyPatch.context() as patch:
        certificates.use(patch, *files["issued"])
        store = Store(capacity="128MiB")
    with store:
        yield store
