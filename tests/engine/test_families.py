import pytest
import torch

from support.logits import BACKENDS, error, load, our_logits, their_logits
from support.rig import random_tokens
from support.tiny_models import FAMILY_SETTINGS, save_model

TOKENS = random_tokens(70)


@pytest.fixture(scope="module", params=FAMILY_SETTINGS)
def case(request, tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), **FAMILY_SETTINGS[request.param])
    exact = their_logits(folder, TOKENS, torch.float32)
    return folder, exact, error(their_logits(folder, TOKENS, torch.bfloat16), exact)


@pytest.mark.parametrize("path", BACKENDS)
def test_logits_are_as_close_to_float32_as_transformers_in_bfloat16(case, path):
    folder, exact, rounding = case
    assert error(our_logits(load(folder, path), TOKENS), exact) < rounding < 0.1
