"""DFlash, DFlash2 and EAGLE-3 on the cuda back end."""

from unittest import mock

import pytest
import torch

from foredraft_drafter.hidden_states.attention import PagedCache
from foredraft_engine.backends.cuda.backend import CudaBackend
from support.hidden_state_drafters import KINDS, add_record, save_drafter
from support.hidden_state_feed import CHAIN, ask, load, record_scores
from support.rig import random_tokens


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_it_drafts_as_the_reference_does(device, target, tmp_path, kind):
    folder = save_drafter(tmp_path, target, kind, layer={"num_hidden_layers": 1})
    add_record(folder, target, shortlist=list(range(100)))
    rows = torch.randn(40, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    requests = [
        ask(random_tokens(9), rows, depth=2),
        ask(random_tokens(20), rows, number=1, depth=2, temperature=0.8, seed=3),
    ]

    def draft(proposer):
        seen = record_scores(proposer)
        drafts = proposer.propose(requests, CHAIN)
        return [one.tokens[0] for one in drafts], seen[0].logits.cpu().nan_to_num(neginf=0)

    expected_tokens, expected = draft(load(folder, target))
    # The type that a GPU's cache has, under the interpreter too.
    with mock.patch.object(PagedCache, "dtype", staticmethod(lambda device: torch.bfloat16)):
        tokens, logits = draft(load(folder, target, CudaBackend(device)))
    assert (logits - expected).norm() < 0.03 * expected.norm()
    assert tokens == expected_tokens


@pytest.mark.parametrize("kind", KINDS)
def test_attention_never_goes_to_cudnn_which_would_plan_for_each_length(target, tmp_path, kind):
    proposer = load(save_drafter(tmp_path, target, kind), target)
    attend, allowed = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*arguments):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments)

    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", watched):
        assert proposer.propose([ask(random_tokens(9), torch.randn(40, 64).bfloat16(), depth=2)], CHAIN)[0]
    assert set(allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
