import pytest

from support.control_plane import ControlPlane
from support.kubelet import Kubelet
from support.release import PACED_COMMAND, Release
from support.tiny_models import save_model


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
