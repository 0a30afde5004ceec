"""Models on real Ray ranks, loaded as the command line loads them."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import psutil
import torch

from foredraft_cli.loading import Compute, load_target
from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.sampling import SamplingMetadata, SequenceData
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.ranks import launch
from foredraft_verifier.scheduling.request import Request
from foredraft_verifier.spec_decode.controller import FixedController
from foredraft_verifier.spec_decode.speculator import Speculator
from foredraft_verifier.verifier import Verifier
from support.rig import Result

# The real driver, with ranks that answer a step with its logits if it asks for a row below 0.
_DRIVER = """
import runpy
from foredraft_verifier.ranks import actor, rank_group

class RankActor(actor.RankActor):
    def serve(self):
        from foredraft_engine.sampling import SamplerOutputs

        runner = self._rank._runner
        sample = runner.execute

        def execute(segments, inputs):
            if (inputs.records["row"] >= 0).all():
                return sample(segments, inputs)
            logits = runner.forward(segments).cpu()
            padded = logits.new_zeros(len(logits), inputs.result_shape()[1])
            padded[:, : logits.shape[1]] = logits
            return SamplerOutputs(padded.numpy())

        runner.execute = execute
        super().serve()

rank_group.RankActor = RankActor
runpy.run_module("foredraft_verifier.ranks.driver", run_name="__main__")
"""


def _forward(model, segments):
    vocab_size = model.config.vocab_size
    request = SamplingMetadata(-1, SequenceData([0], 1, SamplingParams(), b""), logprobs=vocab_size // 2)
    return torch.tensor(model.execute(segments, [request]).table[:, :vocab_size])


def _with_node_id(rank):
    raylet = next(one for one in psutil.Process(rank.pid).parents() if one.name() == "raylet")
    return SimpleNamespace(**vars(rank), node_id=raylet.pid)


@contextmanager
def on_ranks(folder, tp=2, *, backend=None, device="cpu", kv_cache_tokens=2048, **options):
    """Yields the model, with a `forward` like a `Runner`'s and a `node_id` for each rank."""
    compute = Compute(backend, None, None, kv_cache_tokens, device=device, tp=tp, **options)
    with mock.patch.object(launch, "_DRIVER", ("-c", _DRIVER)), load_target(folder, compute) as model:
        model.forward = partial(_forward, model)
        model.ranks = [_with_node_id(rank) for rank in model.ranks]
        yield model


def generate(model, prompts, drafter=None):
    """Answers the prompts in one batch, with log probabilities."""
    metrics, results = VerifierMetrics(), [Result() for _ in prompts]
    verifier = Verifier(
        model,
        Speculator(FixedController(8), model.config.vocab_size, None, drafter, metrics),
        256,
        64,
        metrics,
    )
    for prompt, result in zip(prompts, results, strict=True):
        seq_data = SequenceData(list(prompt), len(prompt), SamplingParams(seed=1), b"")
        verifier.add(Request(seq_data, 40, result.steps.append, logprobs=1))
    while verifier.step():
        pass
    assert verifier.pool.used == 0
    return results


def ray_processes(rank_pid):
    """Everything in a private Ray that holds this rank, its driver first."""
    driver = next(
        one for one in psutil.Process(rank_pid).parents() if "ranks.driver" in " ".join(one.cmdline())
    )
    return [driver, *driver.children(recursive=True)]
