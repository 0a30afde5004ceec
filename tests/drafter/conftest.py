import pytest

from foredraft_verifier.spec_decode.controller import FixedController
from support.tiny_models import save_model


@pytest.fixture(scope="session")
def deep_target(tmp_path_factory):
    """Has layers enough for the default captured layers to differ."""
    return save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(autouse=True)
def patient_controller(monkeypatch):
    """Accepted drafts are counted, so a stall must not cut one short."""
    monkeypatch.setattr(FixedController, "_WAIT_SECONDS", 600)
