from types import SimpleNamespace

import pytest

from foredraft_router.lora import admin
from support.local_cluster import Servers
from support.rig import Rig


@pytest.fixture
def servers():
    with Servers() as running:
        yield running


@pytest.fixture(scope="session")
def adapters(target, tmp_path_factory):
    """The adapters a, b and c, in one folder."""
    # PEFT is slow to import.
    from support.adapters import save_adapter

    folder = tmp_path_factory.mktemp("adapters")
    paths = {name: str(save_adapter(folder / name, target, seed)) for seed, name in enumerate("abc")}
    return SimpleNamespace(folder=folder, paths=paths)


@pytest.fixture
def one_router(monkeypatch):
    """A change to the adapters then does not wait for other routers."""
    monkeypatch.setattr(admin, "SPREAD_SECONDS", 0)


@pytest.fixture(scope="session")
def plain(target):
    """The tokens of undisturbed plain decoding, past any end token."""
    return lambda prompt, count, **params: Rig(target, k=0).generate(prompt, count, **params).tokens
