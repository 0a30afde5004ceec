import pytest
import torch

from foredraft.errors import SetupError
from foredraft_engine.backends import driver


def test_a_gpu_beside_a_torch_without_cuda_is_an_error_unless_it_is_hidden(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(driver, "_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not driver.has_gpu()
    (tmp_path / "nvidia3").touch()
    with pytest.raises(SetupError, match="built without CUDA"):
        driver.has_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not driver.has_gpu()
