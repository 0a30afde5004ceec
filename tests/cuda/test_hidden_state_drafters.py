"""DFlash, DFlash2 and EAGLE-3 on the cuda back end."""

from unittest import mock

import pytest
import torch

from foredraft_engine.backends.cuda import executable as executables
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.device import Device
from support.hidden_state_drafters import KINDS, add_record, save_drafter
from support.hidden_state_feed import CHAIN, ask, load, record_logits
from support.interpreter import freeze
from support.rig import random_tokens


@pytest.mark.full
@pytest.mark.parametrize("replays", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_it_drafts_as_the_reference_does(device, target, tmp_path, kind, replays):
    folder = save_drafter(tmp_path, target, kind, layer={"num_hidden_layers": 1})
    add_record(folder, target, shortlist=list(range(100)))
    rows = torch.randn(40, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    requests = [
        ask(random_tokens(4), rows, depth=2),
        ask(random_tokens(9), rows, number=1, depth=2, temperature=0.8, seed=3),
    ]

    def draft(proposer):
        seen = record_logits(proposer)
        drafts = proposer.propose(requests, CHAIN)
        return [one.tokens[0] for one in drafts], seen[-1].nan_to_num(neginf=0)

    expected_tokens, expected = draft(load(folder, target))
    with mock.patch.object(Device, "capture", freeze), mock.patch.object(executables, "ROW_BUCKETS", (2, 12)):
        ours = load(folder, target, CudaBackend(device))
        with mock.patch.object(executables, "bucket", executables.bucket if replays else lambda *_: None):
            tokens, logits = draft(ours)
    assert (logits - expected).norm() < 0.03 * expected.norm()
    assert tokens == expected_tokens
