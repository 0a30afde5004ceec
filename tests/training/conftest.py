import pytest

from support.trained_drafter import save_learnable_target, train_toy


@pytest.fixture(scope="session")
def learnable(tmp_path_factory):
    return save_learnable_target(tmp_path_factory.mktemp("learnable"))


@pytest.fixture(scope="session")
def toy(learnable, tmp_path_factory):
    """A trained drafter's folder, and its run's history."""
    out = tmp_path_factory.mktemp("toy")
    return out, train_toy(learnable, out)
