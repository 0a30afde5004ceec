import time
from dataclasses import replace

import pytest
import torch

from foredraft_drafter.draft_model.proposer import Batch
from foredraft_drafter.hidden_states import attention, block_drafter, loading
from foredraft_drafter.hidden_states.block_tree import choose_trees
from foredraft_drafter.hidden_states.guessing import DraftSampler
from foredraft_drafter.hidden_states.vocabulary import Scores
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.factory import DEFAULT_KV_BYTES
from foredraft_engine.backends.reference.sampler import choose
from foredraft_engine.config import ModelConfig
from foredraft_engine.drafter_config import read_drafter_config
from foredraft_engine.proposer import Draft, DraftBudget
from foredraft_engine.sampling import SamplingMetadata
from foredraft_kv import BLOCK_SIZE
from support.hidden_state_drafters import KINDS, add_record, save_drafter
from support.hidden_state_feed import CHAIN, TREES, ask, best_path, load, paths, record_scores
from support.rig import random_tokens

ROWS = torch.randn(700, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
TOKENS = random_tokens(700)
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7, "num_hidden_layers": 2}
SAMPLED = {"temperature": 0.9, "seed": 3}


def assert_same(draft, expected):
    assert draft and paths(draft) == pytest.approx(paths(expected), abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_gets_the_drafts_of_its_requests_alone(tmp_path, target, monkeypatch, kind):
    folder = add_record(save_drafter(tmp_path, target, kind, layer=WINDOW), target, shortlist=[*range(60)])
    # Low limits, so that the batch takes several passes and groups.
    monkeypatch.setitem(attention._GATHERED_KEYS, "cpu", 150)
    monkeypatch.setattr(block_drafter, "_PASS_ROWS", 15)
    together = load(folder, target)
    together.drafter.model._cache.entries.fill_(torch.nan)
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
    folder, logits = save_drafter(tmp_path, target, kind, layer={"attention_bias": True}), []
    for proposer in (load(folder, target), load(folder, target, CpuBackend(int8=int8))):
        seen = record_scores(proposer)
        proposer.propose([ask(TOKENS[:length], ROWS, number=length) for length in (20, 45)], CHAIN)
        logits.append(seen[0].logits)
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
    seen = record_scores(whole)
    for depth, token in enumerate(path):
        # A sure hint leads the whole head along the same path.
        along = ask(TOKENS[:13], ROWS, depth=depth + 1, hint=Draft.chain(path[:depth], [0.999] * depth))
        whole.propose([along], DraftBudget(60, 0, [0.0] * 9, [0.0] * 2, [0.0] * 2))
        logits = torch.full((259,), -torch.inf)
        logits[allowed] = seen[-1].logits[0, -1, allowed]
        assert token == choose(logits, SamplingMetadata(0, request.seq_data, path[:depth])).token


def test_penalties_count_the_likeliest_earlier_tokens_of_a_block():
    logits = torch.tensor([[[0.0, 3.0, 2.0, 2.5], [0.0, 3.0, 2.0, 2.5]]])
    seq_data = ask([0, 3], ROWS, presence_penalty=2).seq_data
    guesses = DraftSampler(CpuBackend(), 4).guess(Scores(logits, None), [seq_data], [[]], 1)
    assert [row[0][0] for row in guesses] == [1, 2]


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
    ours.drafter._block_seconds, seen = 0.002, record_scores(ours)
    sure, unsure = (Draft.chain([5] * 9, [prob] * 9) for prob in (0.99, 0.6))
    draft_budget = DraftBudget(60, 200, [0.1] * 8)
    ours.propose([ask(TOKENS[:21], ROWS, hint=sure)], draft_budget)
    ours.propose([ask(TOKENS[:22], ROWS, depth=0)], draft_budget)
    ours.propose([ask(TOKENS[:23], ROWS)], DraftBudget(60, 200, [0.5], hit_rate=0.4))
    assert not seen and ours.covered(0) == 22
    ours.propose([ask(TOKENS[:24], ROWS, hint=unsure)], draft_budget)
    assert len(seen) == 1


def tree(rows, prices, hint=None, **params):
    request = ask([3], ROWS, hint=hint, **params)
    return paths(
        choose_trees([request], [lambda depth, _: rows[depth]], len(rows), DraftBudget(60, 0, prices))[0]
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
    assert tree(rows, [0.1] * 9, hint) == {(10,): 0.5, (10, 20): 0.9, (7,): 0, (7, 20): 0.9, (7, 21): 0.05}


def test_loading_runs_the_sampler_with_and_without_filters_and_edits(tmp_path, target):
    backend, params = CpuBackend(), []
    sample = backend.sample
    backend.sample = lambda logits, sampler_inputs: (
        params.append(sampler_inputs[0].seq_data.params) or sample(logits, sampler_inputs)
    )
    load(save_drafter(tmp_path, target), target, backend)
    assert {(bool(one.top_k), bool(one.logit_bias)) for one in params} == {(False, False), (True, True)}


def test_the_default_cache_leaves_a_large_gpu_to_the_served_model(tmp_path, target, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (80 << 30, 80 << 30))
    model = ModelConfig.read(target)
    model = replace(model, rope=replace(model.rope, context_length=40960))
    config = replace(read_drafter_config(save_drafter(tmp_path, target), model), kv_heads=20, head_dim=128)
    token_bytes = 20480
    size = loading._count_blocks(config, model, torch.device("cuda"), None) * BLOCK_SIZE * token_bytes
    assert size == pytest.approx(DEFAULT_KV_BYTES, rel=0.001)
