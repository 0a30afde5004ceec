import pytest
import torch

from support.logits import error, load, our_logits, their_logits, unrounded_keys
from support.rig import random_tokens
from support.shards import Shards
from support.tiny_models import HYBRID_SETTINGS, save_model

TOKENS = random_tokens(70)


@pytest.fixture(scope="module", params=HYBRID_SETTINGS)
def case(request, tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), **HYBRID_SETTINGS[request.param])
    return folder, their_logits(folder, TOKENS, torch.float32)


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_rounded_keys_the_mathematics_is_transformers(case, ranks):
    with unrounded_keys():
        model = load(case[0], "reference") if ranks == 1 else Shards(case[0], "reference", ranks)
        assert error(our_logits(model, TOKENS), case[1]) < 2e-5
