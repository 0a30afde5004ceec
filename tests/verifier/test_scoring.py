"""A prompt's log probabilities, in a verifier that is stepped by hand."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.rig import Rig, draft_model, random_tokens

PROMPT = random_tokens(70)


def scores_of(result):
    return [score for step in result.steps for score in step.prompt_logprobs]


@pytest.fixture(scope="module")
def cold(target):
    return scores_of(Rig(target).generate(PROMPT, 0, prompt_logprobs=3))


def test_scores_are_those_of_transformers(target, cold):
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)(
            torch.tensor([PROMPT])
        ).logits
    expected = logits[0, :-1].log_softmax(-1)
    assert [one.token for one in cold] == PROMPT[1:]
    assert [one.logprob for one in cold] == pytest.approx(expected[range(69), PROMPT[1:]].tolist(), abs=0.1)
    assert [one.top_logprobs[0][1] for one in cold] == pytest.approx(expected.amax(-1).tolist(), abs=0.1)


@pytest.mark.parametrize("options", [{}, {"step_tokens": 7}, {"max_outputs": 5}])
def test_a_warm_cache_chunks_drafts_and_sampling_settings_change_no_bit(target, draft, cold, options):
    rig = Rig(target, model=draft_model(draft), **options)
    params = {"temperature": 1, "seed": 3, "repetition_penalty": 2, "logit_bias": {PROMPT[5]: -100}}
    plain = rig.generate(PROMPT, 20, **params)
    scored = rig.generate(PROMPT, 20, prompt_logprobs=3, **params)
    assert scores_of(scored) == cold and scored.tokens == plain.tokens and scored.accepted
    widest = max(len(step.prompt_logprobs) + bool(step.tokens) + step.drafted for step in scored.steps)
    assert widest <= options.get("max_outputs", 256)


def test_a_preempted_request_reports_each_score_once(target, cold):
    rig = Rig(target, step_tokens=40)
    result = rig.submit(PROMPT, 0, prompt_logprobs=3)
    rig.verifier.step()
    rig.scheduler._preempt(result.request)
    rig.finish()
    assert scores_of(result) == cold and result.steps[-1].finish_reason == "length" and not result.tokens
