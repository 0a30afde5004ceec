import math
import random
from unittest import mock

import pytest
import torch

from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.cpu import _native
from foredraft_engine.backends.cuda import sampler
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.checks.sampling import NOISE_VECTORS, device_noise
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.sampling import SamplingMetadata, SequenceData


def sampler_input(row=0, history=(), output=(), path=(), logprobs=None, guesses=0, allowed=b"", **params):
    seq_data = SequenceData([*history, *output], len(history), SamplingParams(**params), b"")
    return SamplingMetadata(row, seq_data, path, logprobs, guesses, allowed)


def test_the_noise_is_the_cpus(device):
    for key, bits in NOISE_VECTORS.items():
        assert _native.uniform_noise(*key) == (bits + 0.5) / 2**23
    for seed, index in ((0, 0), (7, 1), (2**64 - 1, 4095), (2**40 + 3, 2**31 - 1)):
        ours = device_noise(seed, index, 500, device).tolist()
        assert ours == [_native.uniform_noise(seed, index, token) for token in range(500)]


@pytest.mark.parametrize("count", [60, pytest.param(600, marks=pytest.mark.full)])
def test_sampling_agrees_with_the_reference_under_every_setting(device, count):
    generator = random.Random(0)
    torch.manual_seed(0)
    logits = torch.stack([torch.randn(203) * generator.choice([0.5, 3, 12]) for _ in range(count)])
    sampler_inputs = [
        sampler_input(
            row,
            # A drafter's vocabulary may end before a token of the prompt.
            [*generator.choices(likely, k=3), 250],
            generator.choices(likely, k=4),
            generator.choices(likely, k=generator.randrange(3)),
            logprobs=generator.choice([None, 0, 4]),
            guesses=generator.choice([0, 6]),
            allowed=generator.choice([b"", b"", generator.randbytes(28), (5 << 30).to_bytes(28, "little")]),
            seed=generator.getrandbits(64),
            temperature=generator.choice([0, 0.01, 0.7, 1, 50]),
            top_k=generator.choice([0, 1, 5, 1000]),
            top_p=generator.choice([1, 0.9, 0.2]),
            min_p=generator.choice([0, 0, 0.2, 1]),
            repetition_penalty=generator.choice([1, 1.4, 0.7]),
            presence_penalty=generator.choice([0, 1.5, -1]),
            frequency_penalty=generator.choice([0, 0.8]),
            logit_bias={generator.choice([likely[0], 9, 210]): generator.choice([0, 5, -100])},
            min_tokens=generator.choice([4, 6]),
            end_token_ids=frozenset(likely[:2]),
        )
        for row, likely in enumerate(logits.topk(8).indices.tolist())
    ]
    with mock.patch.object(sampler, "SAMPLES_AT_ONCE", 25):
        choices = CudaBackend(device).sample(logits, sampler_inputs)
    for asked, ours, theirs in zip(
        sampler_inputs, choices, ReferenceBackend().sample(logits, sampler_inputs), strict=True
    ):
        assert ours.token == theirs.token, asked
        assert asked.logprobs is None or ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
        assert dict(ours.top_logprobs) == pytest.approx(dict(theirs.top_logprobs), abs=1e-4)
        assert dict(ours.guesses) == pytest.approx(dict(theirs.guesses), abs=1e-4)


def test_the_lower_id_wins_a_tie(device):
    logits = torch.full((2, 4200), -9.0)
    logits[0, [4197, 2041, 2070]] = 3
    logits[1, 5], logits[1, 6] = -0.0, 0.0
    sampler_inputs = [
        sampler_input(temperature=0, logprobs=3),
        sampler_input(top_k=1, seed=5),
        sampler_input(top_p=0.01),
        sampler_input(1, temperature=0),
    ]
    choices = CudaBackend(device).sample(logits, sampler_inputs)
    assert [choice.token for choice in choices] == [2041, 2041, 2041, 5]
    assert [token for token, _ in choices[0].top_logprobs] == [2041, 2070, 4197]


def test_extreme_logits_and_settings_still_give_a_token_of_the_vocabulary(device):
    logits = torch.tensor([[math.nan] * 5, [1, math.nan, -math.inf, 2, 0], [0, math.inf, 0, 0, 0]])
    sampler_inputs = [
        sampler_input(0, top_p=0.5, top_k=2),
        sampler_input(1, temperature=1e-300, top_p=1e-300, logprobs=20, guesses=6),
        sampler_input(2, temperature=100, min_p=0.5, top_p=0.99),
    ]
    choices = CudaBackend(device).sample(logits, sampler_inputs)
    assert [choice.token for choice in choices] == [0, 3, 1]
    assert [token for token, _ in choices[1].top_logprobs] == [3, 0, 4, 1, 2]
    assert choices[1].guesses == [(3, 1.0)]


def test_a_draw_beyond_the_logits_or_the_lists_is_refused(device):
    backend, logits = CudaBackend(device), torch.zeros(1, 5)
    assert backend.sample(logits[:0], []) == []
    with pytest.raises(ValueError, match="row 1 of 1"):
        backend.sample(logits, [sampler_input(1)])
    with pytest.raises(ValueError, match="0 to 32 guesses"):
        backend.sample(logits, [sampler_input(guesses=33)])
