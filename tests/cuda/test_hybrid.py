"""Recurrent layers on the `cuda` back end."""

import functools
from unittest import mock

import pytest
import torch

from foredraft_cli.doctor.hybrids import SMALL_HYBRID, check_hybrid
from foredraft_engine.backends.cuda import executable as executables
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.plan import Limits, make_plan
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from support import rig as rigs
from support.hybrid import ODD_HEADS, PATH, SCENARIOS, Hybrid, random_tree
from support.interpreter import TakingTurns, freeze
from support.logits import error, segment, their_logits
from support.rig import random_tokens
from support.shards import join_ranks, on_each
from support.tiny_models import HYBRID_SETTINGS, save_model

# The interpreter pays for every head.
SMALL = HYBRID_SETTINGS["qwen3.5"] | {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 8,
}
QUICK = ("a_mixed_batch_gives_each_row_its_own_gates", "padding_rows_advance_no_state")
full = functools.partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("small"), **SMALL)


@functools.cache
def load(folder, device, kv_int8=False):
    return Hybrid(folder, CudaBackend(device, kv_int8=kv_int8))


def last_logits(folder, device, tokens, ranks=None):
    runner = Runner(folder, CudaBackend(device), 64, ranks=ranks)
    runner.forward([segment(runner, tokens[:2], 0, 0)])
    return runner.forward([segment(runner, tokens[2:], 2, 6)]).to("cpu", copy=True)


def assert_as_close_as_bfloat16(logits, folder, tokens):
    exact, rounded = (their_logits(folder, tokens, dtype)[2:] for dtype in (torch.float32, torch.bfloat16))
    assert error(logits, exact) < min(1.2 * error(rounded, exact), 0.1)


@pytest.mark.full
@pytest.mark.parametrize(
    "settings", [*HYBRID_SETTINGS.values(), SMALL | ODD_HEADS], ids=[*HYBRID_SETTINGS, "odd"]
)
def test_logits_match_transformers(device, tmp_path, settings):
    folder, tokens = save_model(tmp_path, **settings), random_tokens(8)
    assert_as_close_as_bfloat16(last_logits(folder, device, tokens), folder, tokens)


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
@pytest.mark.parametrize("family", ["qwen3.5", full("qwen3.5 moe")])
def test_two_ranks_match_transformers(device, tmp_path, family):
    folder, tokens = save_model(tmp_path, **HYBRID_SETTINGS[family]), random_tokens(8)
    first, second = on_each(
        lambda ranks: last_logits(folder, device, tokens, TakingTurns(ranks)), join_ranks(2)
    )
    assert torch.equal(first, second)
    assert_as_close_as_bfloat16(first, folder, tokens)


@pytest.mark.parametrize("scenario", [name if name in QUICK else full(name) for name in SCENARIOS])
def test_state(device, small, scenario):
    SCENARIOS[scenario](load(small, device).reset())


@pytest.mark.full
def test_state_beside_int8_keys(device, small):
    model = load(small, device, kv_int8=True)
    SCENARIOS["a_step_without_drafts_follows_accepted_drafts"](model.reset())
    SCENARIOS["blocks_that_held_a_state_can_hold_keys_and_then_a_state_again"](model.reset())


@pytest.mark.full
def test_graphs_replay_trees_and_a_larger_tree_keeps_its_rows_elsewhere(device, small):
    for buckets in ((4, 16), (4,)):
        with (
            mock.patch.object(Device, "capture", freeze),
            mock.patch.object(executables, "ROW_BUCKETS", buckets),
        ):
            SCENARIOS["a_step_without_drafts_follows_accepted_drafts"](
                Hybrid(small, CudaBackend(device)).reset()
            )


def test_a_read_waits_for_the_work_that_writes_a_state(device, small):
    model = load(small, device).reset()
    request, saved, target = model.request(), model.state(), model.state()
    with mock.patch.object(
        model.executable._writes, "record", wraps=model.executable._writes.record
    ) as record:
        model.run(request.chain(2, saves=[(1, saved)]))
        assert set(record.call_args.args[0]) == {request.block, *request.state, *saved}
        model.run(request.tree(target))
        record.reset_mock()
        model.executable.commit_states([1, PATH[0]])
        record.assert_called_once_with(target)


@pytest.mark.full
def test_the_doctors_hybrid_model(device):
    assert "bits of plain decoding" in check_hybrid(SMALL_HYBRID, device)


def visits_of(parents):
    tree = Segment([0] * len(parents), [], 0, 0, 0, parents, states=[0, 0])
    words = make_plan([tree], len(parents), Limits(1, 1, (), full=False, state_parts=1)).words.tolist()
    walk = words[words[words[layout.WALKS_AT]] :]
    return words[walk[layout.VISITS_AT] :][: walk[layout.FIRST_LEG + layout.VISITED]]


def test_a_walk_reaches_every_node_of_any_tree_from_its_parent():
    for parents in map(random_tree, range(200)):
        state, marked, seen = -1, -1, set()
        for node, flags in (divmod(visit, layout.FLAGS.value) for visit in visits_of(parents)):
            assert parents[node] == (marked if flags & layout.RESTORES.value else state)
            state, marked = node, node if flags & layout.MARKS.value else marked
            seen.add(node)
        assert len(seen) == len(parents)


def test_a_line_with_leaves_beside_it_takes_one_visit_a_node():
    assert len(visits_of([-1, *(node // 2 * 2 for node in range(63))])) == 64


@pytest.mark.full
def test_a_verifier_commits_trees_and_hands_over_within_a_block(small, device):
    def rig_with(**settings):
        with mock.patch.object(rigs, "CpuBackend", lambda: CudaBackend(device)):
            return rigs.Rig(small, blocks=32, **settings)

    prompt, settings = random_tokens(5), {"temperature": 1, "seed": 1, "logprobs": 1}
    plain = rig_with(k=0).generate(prompt, 8, **settings)
    rig = rig_with(model=rigs.hostile_drafter(prompt + plain.tokens, seed=1), k=7)
    result = rig.submit(prompt, 8, **settings)
    rig.verifier.step()
    rig.verifier.step()
    request = result.request
    request.computed_before, request.computed = rig.verifier.hand_over(request), 0
    rig.verifier.add(request)
    rig.scheduler.plan()
    assert request.computed == request.computed_before > len(prompt)
    rig.finish()
    assert result.samples == plain.samples and result.accepted
    assert torch.equal(result.state, plain.state)
