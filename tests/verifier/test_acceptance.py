"""Endings, penalties and logprobs inside a block of accepted drafts."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from foredraft_engine.proposer import Draft
from support.rig import Double, Rig, draft_model, perfect_drafter, random_tokens
from support.tiny_models import save_model

PROMPT = random_tokens(12)


@pytest.fixture(scope="module")
def answer(target):
    tokens = Rig(target, k=0).generate(PROMPT, 40).tokens
    assert len(set(tokens[:8])) == 8
    return tokens


@pytest.mark.parametrize("place", range(1, 6))
def test_an_end_token_cuts_the_block_wherever_it_falls(target, answer, place):
    rig = Rig(target, k=4, model=perfect_drafter(PROMPT + answer))
    result = rig.generate(PROMPT, 40, end_token_ids=frozenset([answer[place]]))
    assert result.tokens == answer[: place + 1]
    assert [step.finish_reason for step in result.steps] == [None, "stop"]
    assert result.accepted == min(place, 4)


def test_a_rejected_end_token_ends_nothing(target, answer):
    assert 2 not in answer
    rig = Rig(target, model=Double(lambda request: Draft.chain([2], [1.0])))
    result = rig.generate(PROMPT, 40, end_token_ids=frozenset([2]))
    assert (result.tokens, result.accepted, result.drafted) == (answer, 0, 38)


@pytest.mark.parametrize(
    ("max_tokens", "end_at", "length", "reason"),
    [(4, 2, 2, "stop"), (4, 5, 4, "length"), (1, 2, 1, "length")],
)
def test_the_earliest_ending_wins(target, answer, max_tokens, end_at, length, reason):
    rig = Rig(target, k=6, model=perfect_drafter(PROMPT + answer))
    result = rig.generate(PROMPT, max_tokens, end_token_ids=frozenset([answer[end_at - 1]]))
    assert (result.tokens, result.steps[-1].finish_reason) == (answer[:length], reason)


def test_min_tokens_holds_inside_a_block(target):
    settings = {"end_token_ids": frozenset([2]), "logit_bias": {2: 100}, "min_tokens": 7}
    result = Rig(target, k=12, model=draft_model(target)).generate(PROMPT, 40, **settings)
    assert result.tokens.index(2) == 7
    assert result.accepted >= 5


def test_penalties_count_the_earlier_tokens_of_a_block_and_no_rejected_ones(target):
    prompt, settings = [50] * 12, {"logit_bias": {50: 14}, "frequency_penalty": 2}
    assert Rig(target, k=0).generate(prompt, 30, logit_bias={50: 14}).tokens == [50] * 30
    plain = Rig(target, k=0).generate(prompt, 30, **settings)
    assert 3 < plain.tokens.count(50) < 12

    stubborn = Rig(target, model=Double(lambda request: Draft.chain([50] * 4, [1.0] * 4)))
    result = stubborn.generate(prompt, 30, **settings)
    assert result.tokens == plain.tokens
    assert 0 < result.accepted < result.drafted


def test_logprobs_come_from_the_target_for_every_token(target, draft):
    plain = Rig(target, k=0).generate(PROMPT, 12, logprobs=3)
    result = Rig(target, k=4, model=draft_model(draft)).generate(PROMPT, 12, logprobs=3)
    assert result.samples == plain.samples
    assert result.accepted > 3

    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    exact = (
        model(torch.tensor([PROMPT + result.tokens])).logits[0, len(PROMPT) - 1 : -1].detach().log_softmax(1)
    )
    for choice, row in zip(result.samples, exact, strict=True):
        assert choice.logprob == pytest.approx(float(row[choice.token]), abs=0.08)
        assert [value for _, value in choice.top_logprobs] == pytest.approx(
            row.topk(3).values.tolist(), abs=0.08
        )


@pytest.mark.parametrize("prompt_length", [57, 62, 63])
def test_drafts_shrink_to_the_room_that_the_context_leaves(target, prompt_length):
    prompt, room = random_tokens(prompt_length), 64 - prompt_length
    plain = Rig(target, k=0).generate(prompt, room)
    rig = Rig(target, k=5, blocks=4, model=perfect_drafter(prompt + plain.tokens + [9] * 9))
    result = rig.generate(prompt, room)
    assert (result.tokens, result.steps[-1].finish_reason) == (plain.tokens, "length")
    assert result.accepted == result.drafted == max(0, room - 2)


@pytest.mark.parametrize(("prompt_length", "drafts"), [(20, True), (40, False)])
def test_a_request_outgrows_a_drafter_with_a_shorter_context(target, tmp_path, prompt_length, drafts):
    prompt, short = random_tokens(prompt_length), save_model(tmp_path, max_position_embeddings=32)
    result = Rig(target, k=5, model=draft_model(short)).generate(prompt, 40)
    assert result.tokens == Rig(target, k=0).generate(prompt, 40).tokens
    assert bool(result.accepted) == drafts
    assert not any(step.drafted for step in result.steps[-15:])


@pytest.mark.parametrize(("target_rows", "draft_rows"), [(320, 259), (259, 320)])
def test_padded_tables_work_in_either_direction(tmp_path, target_rows, draft_rows):
    def save(name, rows):
        return save_model(
            tmp_path / name, vocab_size=320, edit=lambda model: model.resize_token_embeddings(rows)
        )

    target, draft = save("target", target_rows), save("draft", draft_rows)
    result = Rig(target, model=draft_model(draft)).generate(PROMPT, 100)
    assert result.tokens == Rig(target, k=0).generate(PROMPT, 100).tokens
    assert (max(result.tokens) >= 259) == (target_rows == 320)
    assert result.accepted > 10
