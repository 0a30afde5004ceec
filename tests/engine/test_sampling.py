import math
import random

import pytest
import torch
from scipy import stats
from transformers.generation import logits_process

from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.cpu import _native
from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.backends.reference.sampler import uniform_noise
from foredraft_engine.sampling import SamplingMetadata, SequenceData


def sampler_input(history=(), output=(), logprobs=None, **params):
    seq_data = SequenceData([*history, *output], len(history), SamplingParams(**params), b"")
    return SamplingMetadata(0, seq_data, logprobs=logprobs)


def test_noise_is_philox_on_every_back_end():
    # The first word of Philox4x32-10 at counter 0 under key 0.
    assert _native.uniform_noise(0, 0, 0) == ((0x6627E8D5 >> 9) + 0.5) / 2**23
    for seed, index in ((0, 0), (7, 1), (2**64 - 1, 4095), (2**40 + 3, 2**31 - 1)):
        reference = uniform_noise(seed, index, 500).tolist()
        assert reference == [_native.uniform_noise(seed, index, token) for token in range(500)]
        assert 0 < min(reference) < 0.05 < 0.95 < max(reference) < 1


@pytest.mark.parametrize("path", kernel_paths())
def test_native_sampling_agrees_with_the_reference_under_every_setting(path):
    generator, native = random.Random(0), CpuBackend(path)
    torch.manual_seed(0)
    for seed in range(300):
        logits = torch.randn(1, 203) * generator.choice([0.5, 3, 12])
        likely = logits[0].topk(8).indices.tolist()
        asked = sampler_input(
            generator.choices(likely, k=3),
            generator.choices(likely, k=5),
            logprobs=4,
            seed=seed,
            temperature=generator.choice([0, 0.01, 0.7, 1, 50]),
            top_k=generator.choice([0, 1, 5, 1000]),
            top_p=generator.choice([1, 0.9, 0.2]),
            min_p=generator.choice([0, 0.2, 1]),
            repetition_penalty=generator.choice([1, 1.4, 0.7]),
            presence_penalty=generator.choice([0, 1.5, -1]),
            frequency_penalty=generator.choice([0, 0.8]),
            logit_bias={generator.randrange(203): generator.choice([0, 5, -100])},
            min_tokens=generator.choice([5, 6]),
            end_token_ids=frozenset(likely[:2]),
        )
        (ours,), (theirs,) = native.sample(logits, [asked]), ReferenceBackend().sample(logits, [asked])
        assert ours.token == theirs.token, asked
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
        assert dict(ours.top_logprobs) == pytest.approx(dict(theirs.top_logprobs), abs=1e-4)


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 0.7, "top_k": 3}, [logits_process.TopKLogitsWarper(3)]),
        ({"temperature": 1.5, "top_p": 0.8}, [logits_process.TopPLogitsWarper(0.8)]),
        ({"temperature": 0.9, "min_p": 0.15}, [logits_process.MinPLogitsWarper(0.15)]),
    ],
)
def test_samples_follow_the_distribution_that_transformers_defines(params, warpers):
    logits = torch.tensor([[1.2, -0.5, 2.0, 0.1, 1.7, -2.0, 0.9, 0.0]])
    scores = logits.double() / params["temperature"]
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores.softmax(1)[0] * 50_000
    choices = CpuBackend().sample(logits, [sampler_input(seed=seed, **params) for seed in range(50_000)])
    counts = torch.tensor([choice.token for choice in choices]).bincount(minlength=8)
    assert counts[expected == 0].sum() == 0
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize("path", [*kernel_paths(), "reference"])
def test_the_lower_id_wins_a_tie(path):
    backend = ReferenceBackend() if path == "reference" else CpuBackend(path)
    logits = torch.zeros(1, 100)
    logits[0, [97, 41, 70]] = 3
    sampler_inputs = [
        sampler_input(temperature=0, logprobs=3),
        sampler_input(top_k=1, seed=5),
        sampler_input(top_p=0.01, seed=6),
    ]
    choices = backend.sample(logits, sampler_inputs)
    assert [choice.token for choice in choices] == [41, 41, 41]
    assert [token for token, _ in choices[0].top_logprobs] == [41, 70, 97]
    assert choices[0].logprob == pytest.approx(3 - math.log(3 * math.exp(3) + 97))


def test_penalties_and_bias_have_their_documented_size():
    def winner(rival, **settings):
        return (
            CpuBackend()
            .sample(torch.tensor([[4.0, rival]]), [sampler_input(temperature=0, **settings)])[0]
            .token
        )

    for settings, lowered_to in (
        ({"history": [0], "repetition_penalty": 2}, 2),
        ({"history": [0], "presence_penalty": 2, "frequency_penalty": 2}, 4),
        ({"output": [0, 0, 0], "presence_penalty": 1}, 3),
        ({"output": [0, 0, 0], "frequency_penalty": 0.5}, 2.5),
        ({"logit_bias": {0: -3}}, 1),
    ):
        assert (winner(lowered_to - 0.01, **settings), winner(lowered_to + 0.01, **settings)) == (0, 1)
