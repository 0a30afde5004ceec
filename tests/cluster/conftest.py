import pytest

from support.local_cluster import Servers


@pytest.fixture
def servers():
    with Servers() as running:
        yield running
