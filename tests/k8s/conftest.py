import functools
import subprocess

import pytest
import yaml

from support.control_plane import CHART, ControlPlane, bare_environment
from support.kubelet import Kubelet
from support.release import PACED_COMMAND, Release
from support.tiny_models import save_model


@pytest.fixture(scope="session")
def helm(program, tmp_path_factory):
    home = tmp_path_factory.mktemp("helm")
    return lambda *arguments: subprocess.run(
        [program("helm"), *map(str, arguments)],
        env=bare_environment(home),
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.fixture(scope="session")
def render(helm):
    """Returns the objects by kind and name."""
    template = functools.cache(functools.partial(helm, "template"))

    def objects(*settings, release="chat", flags=()):
        done = template(release, CHART, *(f"--set={one}" for one in settings), *flags)
        assert done.returncode == 0, done.stderr
        found = filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))
        return {(one["kind"], one["metadata"]["name"].removeprefix(f"{release}-")): one for one in found}

    return objects


@pytest.fixture(scope="module")
def plane(program, tmp_path_factory):
    with ControlPlane(program, tmp_path_factory.mktemp("plane")) as running:
        yield running


@pytest.fixture
def namespace(plane):
    return plane.new_namespace()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The volume at /models. The two share a tokenizer, so only the chart keeps them apart."""
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(("first", "second")):
        save_model(folder / name, seed, max_position_embeddings=100_000)
    return folder


@pytest.fixture
def kubelet(plane, namespace, program, models, tmp_path):
    programs = {"foredraft": PACED_COMMAND, "redis-server": [program("redis-server")]}
    with Kubelet(plane, namespace, tmp_path, programs, {"models": models}, gpus=4) as running:
        yield running


@pytest.fixture
def release(kubelet, tmp_path):
    return Release(kubelet, "chat", tmp_path)
