import gc
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from foredraft import Client
from support import fork_server
from support.processes import Cluster
from support.redis_server import SECRET, RedisServer

# So that no process of the tests makes a secret in the user's home, or uses the user's Redis.
os.environ["FOREDRAFT_CLUSTER_SECRET"] = SECRET
os.environ.pop("FOREDRAFT_REDIS_URL", None)
os.environ["FOREDRAFT_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "foredraft")

# These start first, so that no worker is left with a long file when the others have finished.
SLOW_FILES = (
    "cluster/test_parallel_verifiers.py",
    "k8s/test_release.py",
    "ranks/test_rank_failures.py",
    "cluster/test_failures.py",
    "cluster/test_processes.py",
    "cluster/test_routing.py",
    "ranks/test_ranks.py",
    "cli/test_serve.py",
    "cluster/test_hidden_state_drafters.py",
    "cluster/test_moves.py",
    "k8s/test_chart.py",
    "k8s/test_api_clients.py",
    "kv/test_transfer.py",
    "verifier/test_promise.py",
)


def pytest_configure(config):
    config.add_cleanup((stack := ExitStack()).close)
    stack.enter_context(fork_server.running())


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    if session.config.pluginmanager.has_plugin("dsession"):
        return (yield)
    # Not at the top, since xdist's controller collects nothing and would keep its workers waiting.
    import torch

    torch.set_num_threads(1)
    # Libraries never become garbage, and searching them would stall the servers that run in this process.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def save_model(folder, **settings):
    from support import tiny_models

    return tiny_models.save_model(folder, **settings)


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    """Agrees with the target most of the time."""
    return save_model(tmp_path_factory.mktemp("draft"), noise=0.02)


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """The target with so long a context that an answer outlasts any test."""
    return save_model(tmp_path_factory.mktemp("endless"), max_position_embeddings=100_000)


@pytest.fixture(scope="session")
def cluster(endless):
    """Three real processes. The model drafts for itself, in int8, so drafts are mostly accepted."""
    flags = ("--draft", endless, "--draft-tokens=4", "--served-name=tiny", "--threads=1")
    with Cluster(endless, *flags) as running:
        yield running


@pytest.fixture
def client(cluster):
    with Client(cluster.address, timeout=60) as connected:
        yield connected


@pytest.fixture(scope="session")
def program():
    """Finds a program that is not a Python package. In CI a missing one is a failure."""

    def find(name):
        tools = Path(__file__).parents[1] / ".tools" / "bin"
        found = shutil.which(name) or shutil.which(name, path=tools)
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return found

    return find


@pytest.fixture
def redis(program):
    with RedisServer(program("redis-server")) as running:
        yield running
