"""Feature drafters and KV budgets, through the real verifier on the `cuda` back end."""

from unittest import mock

import pytest
import torch

from foredraft_drafter.hidden_states.loading import load_hidden_state_proposer
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.runner import Runner
from foredraft_verifier.spec_decode.controller import FixedController
from support import rig as rigs
from support.budgets import calibrated_budget
from support.hidden_state_drafters import save_wheel_drafter, save_wheel_target, wheel
from support.rig import perfect_drafter, random_tokens
from support.tiny_models import save_model

pytestmark = pytest.mark.full


class Patient(FixedController):
    # EAGLE-3 stops growing its tree at the deadline, and the interpreter is slow.
    _WAIT_SECONDS = 250.0


@pytest.mark.parametrize("kind", ["dflash2", "eagle3"])
def test_a_drafter_that_reads_the_hidden_states_is_never_wrong(device, tmp_path, kind):
    target = save_wheel_target(tmp_path / "target", num_hidden_layers=1)
    drafter = save_wheel_drafter(tmp_path / "drafter", target, kind)
    proposer = load_hidden_state_proposer(drafter, target, CudaBackend(device, int8=True), 256)
    runner = Runner(target, CudaBackend(device), 8, hidden_states=proposer.spec)
    runner.stored = lambda blocks, count: None
    with mock.patch.object(rigs, "RecordingRunner", lambda *_, **__: runner):
        rig = rigs.Rig(target, model=proposer, controller=Patient(4))
    prompt = wheel(3, 17)
    result = rig.generate(prompt, 11, temperature=0.5, seed=1)
    assert result.tokens == wheel(prompt[-1], 12)[1:]
    assert result.accepted == result.drafted >= 7


def test_drafts_and_chunks_change_no_bit_across_a_compaction(device, tmp_path):
    folder = save_model(tmp_path / "model", num_hidden_layers=1)
    budget = calibrated_budget(folder, tmp_path / "statistics")
    prompt = random_tokens(budget.limit - 3)

    def generate(**settings):
        with (
            mock.patch.object(rigs, "CpuBackend", lambda: CudaBackend(device, kv_int8=True)),
            mock.patch.object(
                rigs.RecordingRunner, "forward", lambda self, step: Runner.forward(self, step).cpu()
            ),
        ):
            return rigs.Rig(folder, budget=budget, blocks=12, **settings).generate(prompt, 9)

    plain = generate(k=0, step_tokens=128)
    drafted = generate(model=perfect_drafter(plain.request.seq_data.tokens), step_tokens=96)
    assert len(plain.kv) == budget.tokens + 5
    assert drafted.accepted >= 4
    assert drafted.tokens == plain.tokens
    assert torch.equal(drafted.kv, plain.kv)
