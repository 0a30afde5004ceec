import pytest

from support.local_cluster import Servers
from support.rig import Rig


@pytest.fixture
def servers():
    with Servers() as running:
        yield running


@pytest.fixture(scope="session")
def plain(target):
    """The tokens of undisturbed plain decoding, past any end token."""
    return lambda prompt, count, **params: Rig(target, k=0).generate(prompt, count, **params).tokens
