import time

import numpy as np
import pytest
import torch

from foredraft_drafter.draft_model.proposer import Batch
from foredraft_drafter.hidden_states import loading, vocabulary
from foredraft_drafter.hidden_states.context import Context
from foredraft_drafter.hidden_states.runner import Prediction
from foredraft_engine import _batch
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.factory import DEFAULT_KV_BYTES
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.backends.reference.sampler import choose
from foredraft_engine.proposer import Draft, DraftBudget, Drafts
from foredraft_engine.sampling import SamplingMetadata
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.pool import BlockPool
from support.hidden_state_drafters import KINDS, add_record, save_drafter
from support.hidden_state_feed import (  # noqa: F401
    CHAIN,
    TREES,
    ask,
    best_path,
    load,
    paths,
    record_logits,
    unrounded_cache,
)
from support.rig import random_tokens

ROWS = torch.randn(700, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
TOKENS = random_tokens(700)
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7, "num_hidden_layers": 2}
SAMPLED = {"temperature": 0.9, "seed": 3}


def assert_same(draft, expected):
    assert draft and paths(draft) == pytest.approx(paths(expected), abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_gets_the_drafts_of_its_requests_alone(tmp_path, target, kind):
    folder = add_record(save_drafter(tmp_path, target, kind, layer=WINDOW), target, shortlist=[*range(60)])
    together = load(folder, target)
    # So low that the batch takes several passes.
    together.drafter.runner.pass_rows = 15 if kind != "eagle3" else 60
    together.drafter.runner._forward._slots.fill_(255)
    cases = [(2, {}), (37, SAMPLED), (16, {}), (600, SAMPLED | {"top_k": 3}), (49, {})]
    for growth in (0, 3, 20):
        requests = [
            ask(TOKENS[at : at + length + growth], ROWS[at:], number=at, depth=2 + at, **params)
            for at, (length, params) in enumerate(cases)
        ]
        first, second = together.propose_batches([Batch(requests[:4], TREES), Batch(requests[4:], TREES)])
    for request, draft in zip(requests, [*first, *second], strict=True):
        assert_same(draft, load(folder, target).propose([request], TREES)[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("int8", "tolerance"), [(False, 0.02), (True, 0.08)])
def test_the_cpu_back_end_agrees_with_the_reference(tmp_path, target, kind, int8, tolerance):
    layer = WINDOW | {"attention_bias": True, "sliding_window": 3, "is_causal": False}
    folder, logits = save_drafter(tmp_path, target, kind, layer=layer), []
    for backend in (ReferenceBackend(int8=int8), CpuBackend(int8=int8)):
        proposer = load(folder, target, backend)
        seen = record_logits(proposer)
        proposer.propose([ask(TOKENS[:length], ROWS, number=length) for length in (20, 45)], CHAIN)
        logits.append(seen[0])
    assert (logits[1] - logits[0]).norm() < tolerance * logits[0].norm()


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
@pytest.mark.parametrize("shortlist", [None, [*range(250, 200, -1)]])
@pytest.mark.parametrize(
    "params",
    [
        {},
        SAMPLED,
        SAMPLED | {"top_p": 0.8, "logit_bias": {2: 1.5}},
        {"logit_bias": {2: 50}, "min_tokens": 6, "end_token_ids": frozenset({2})},
    ],
)
def test_guesses_are_the_samplers_among_the_shortlist_and_the_requests_own_tokens(
    tmp_path, target, kind, shortlist, params
):
    folder = save_drafter(tmp_path, target, kind)
    whole = load(folder, target)
    ours = load(add_record(folder, target, shortlist=shortlist), target, cache_tokens=256)
    ours.propose([ask(TOKENS[:9], ROWS, prompt_length=9, **params)], CHAIN)
    request = ask(TOKENS[:13], ROWS, depth=4, prompt_length=9, **params)
    path = best_path(ours.propose([request], CHAIN)[0])
    assert path[2:] == [2] if "min_tokens" in params else len(path) == 4

    allowed = torch.tensor([*(shortlist or range(259)), *TOKENS[:13], *params.get("logit_bias", ())])
    seen = record_logits(whole)
    for depth, token in enumerate(path):
        # A sure hint leads the whole head along the same path.
        along = ask(TOKENS[:13], ROWS, depth=depth + 1, hint=Draft.chain(path[:depth], [0.999] * depth))
        whole.propose([along], DraftBudget(60, 0, [0.0] * 9, [0.0] * 2, [0.0] * 2))
        logits = torch.full((259,), -torch.inf)
        logits[allowed] = seen[-1][depth if kind == "dflash" else -1, allowed]
        assert token == choose(logits, SamplingMetadata(0, request.seq_data, path[:depth])).token


def test_penalties_count_the_likeliest_earlier_tokens_of_a_block(tmp_path, target):
    ours = load(save_drafter(tmp_path, target), target)
    logits = torch.full((4, 259), -9.0)
    logits[:, 1:4] = torch.tensor([3.0, 2.0, 2.5])
    ours.drafter.runner.predict = lambda *_: Prediction(logits, logits)
    assert best_path(ours.propose([ask([0, 3], ROWS, depth=2, presence_penalty=2)], CHAIN)[0]) == [1, 2]


def test_a_shortlist_changes_no_logit_that_it_keeps_and_holds_the_latest_other_tokens(
    tmp_path, target, monkeypatch
):
    monkeypatch.setattr(vocabulary, "_RARE_TOKENS", 3)
    folder = save_drafter(tmp_path, target, output_multiplier=0.7, final_logit_softcapping=2.0)
    whole, ours = load(folder, target), load(add_record(folder, target, shortlist=[9, 4]), target)
    expected, seen = record_logits(whole), record_logits(ours)
    for proposer in (whole, ours):
        proposer.propose([ask([20, 21, 22, 4, 20, 23], ROWS), ask([4, 30], ROWS, number=1)], CHAIN)
    for rows, theirs, kept in zip(
        seen[0].chunk(2), expected[0].chunk(2), ([4, 9, 20, 22, 23], [4, 9, 30]), strict=True
    ):
        assert rows.isfinite().any(0).nonzero().flatten().tolist() == kept
        torch.testing.assert_close(rows[:, kept], theirs[:, kept], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_each_hidden_state_is_read_once_and_drafts_wait_for_all(tmp_path, target, kind):
    folder = save_drafter(tmp_path, target, kind)
    ours, reads = load(folder, target), []
    for count, covered in ((0, 0), (10, 10), (4, 10), (28, 28), (29, 29), (3, 29)):
        request = ask(TOKENS[:30], ROWS, count=count)
        (draft,) = ours.propose([request], TREES)
        reads += request.hidden_states.reads
        assert (ours.covered(0), bool(draft)) == (covered, covered == 29)
    assert reads == [(0, 10), (10, 28), (28, 29)]
    ours.release(0)
    assert (ours.covered(0), ours.pool.used) == (0, 0)
    assert_same(ours.propose([ask(TOKENS[:30], ROWS)], TREES)[0], draft)


def test_only_an_idle_context_yields_its_room(tmp_path, target, monkeypatch):
    ours = load(save_drafter(tmp_path, target), target, cache_tokens=64)
    first, second, huge = (ask(TOKENS[:length], ROWS, number=length) for length in (40, 30, 70))
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    assert list(map(bool, ours.propose([first, second], CHAIN))) == [True, False]
    monkeypatch.setattr(time, "monotonic", lambda: 10)
    assert not ours.propose([huge], CHAIN)[0] and ours.covered(40) == 39
    assert ours.propose([second], CHAIN)[0] and ours.covered(40) == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("params", [{}, SAMPLED])
def test_bad_input_harms_no_other_request(tmp_path, target, kind, params):
    folder = add_record(save_drafter(tmp_path, target, kind), target, shortlist=[*range(60)])
    good = ask(TOKENS[:20], ROWS, **params)
    not_numbers = ask(TOKENS[:30], ROWS * torch.nan, number=1, **params)
    unknown = ask([-5, 2**31 - 1] * 4, ROWS, number=2, hint=Draft.chain([-9, 10**6], [0.9, 0.9]), **params)
    drafts = load(folder, target, CpuBackend()).propose([not_numbers, good, unknown], TREES)
    assert all(draft.is_well_formed() for draft in drafts)
    assert_same(drafts[1], load(folder, target, CpuBackend()).propose([good], TREES)[0])


def test_no_block_is_computed_that_cannot_pay(tmp_path, target):
    ours = load(save_drafter(tmp_path, target), target)
    ours.propose([ask(TOKENS[:20], ROWS)], CHAIN)
    ours.drafter._block_seconds, seen = 0.002, record_logits(ours)
    sure, unsure = (Draft.chain([5] * 9, [prob] * 9) for prob in (0.99, 0.6))
    draft_budget = DraftBudget(60, 200, [0.1] * 8)
    ours.propose([ask(TOKENS[:21], ROWS, hint=sure)], draft_budget)
    ours.propose([ask(TOKENS[:22], ROWS, depth=0)], draft_budget)
    ours.propose([ask(TOKENS[:23], ROWS)], DraftBudget(60, 200, [0.5], hit_rate=0.4))
    assert not seen and ours.covered(0) == 22
    ours.propose([ask(TOKENS[:24], ROWS, hint=unsure)], draft_budget)
    assert len(seen) == 1


def tree(rows, prices, hint=None, **params):
    """`rows` has each position's guesses."""
    request = ask([3], ROWS, hint=hint, **params)
    context = Context(request.seq_data, BlockPool(1))
    context.begin(len(rows), request.hint.tokens, request.hint.confidences)
    samples = np.full((len(rows), 4, 2), np.nan, np.float32)
    for row, guesses in zip(samples, rows, strict=True):
        row[1 : 1 + len(guesses)] = guesses
    _batch.BlockStep([context], len(rows) + 1, len(rows), 0, 259).accept(samples.reshape(len(rows), -1), 3)
    return paths(
        Drafts(*_batch.write_block_trees([context], _batch.Budget(DraftBudget(60, 0, prices)), 3))[0]
    )


def test_a_tree_holds_the_paths_that_are_worth_a_row_and_all_first_guesses():
    rows = [[(10, 0.6), (11, 0.3), (12, 0.01)], [(20, 0.7), (21, 0.2)], [(30, 0.4), (31, 0.3)]]
    first = {(10,), (11,), (12,)}
    assert tree(rows, [0.3] * 9).keys() == first | {(10, 20)}
    assert tree(rows, [0.15] * 9).keys() == first | {(10, 20), (11, 20), (10, 20, 30)}
    assert tree(rows, [0.15] * 9, end_token_ids=frozenset({10})).keys() == first | {(11, 20)}
    assert tree(rows, [0.01]).keys() == first | {(10, 20)}


def test_a_tree_branches_off_the_hint_and_leaves_it_alone_where_unsure():
    rows = [[(10, 0.5)], [(20, 0.9), (21, 0.05)], [(30, 0.05)], [(40, 0.05)]]
    hint = Draft.chain([7, 21, 8, 9, 5, 6], [0.9] * 6)
    assert tree(rows, [0.1] * 9, hint) == pytest.approx(
        {(10,): 0.5, (10, 20): 0.9, (7,): 0, (7, 20): 0.9, (7, 21): 0.05}
    )


def test_the_default_cache_leaves_a_large_gpu_to_the_served_model(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (80 << 30, 80 << 30))
    token_bytes = 20480
    size = loading._count_blocks(token_bytes, 40960, torch.device("cuda"), None) * BLOCK_SIZE * token_bytes
    assert size == pytest.approx(DEFAULT_KV_BYTES, rel=0.001)
