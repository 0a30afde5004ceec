"""How much sooner a second question on a long document starts, on a model with recurrent state.

The weights are random, in the shape of Qwen3.5-0.8B. Document and question share one message of a chat.
"""

import argparse
import random
import statistics
import time
from collections.abc import Sequence

from foredraft.errors import ForedraftError
from foredraft_cli.doctor.random_model import QWEN3_5_08B
from foredraft_cli.gpu_check.models import load
from foredraft_cli.loading import Compute, choose_backend, choose_batch
from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.backends.factory import create_backend
from foredraft_engine.config import ModelConfig
from foredraft_engine.sampling import SequenceData
from foredraft_engine.step_costs import StepCosts
from foredraft_kv.saving_points import Anchors
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.scheduling.request import Request, StepOutput
from foredraft_verifier.spec_decode.controller import AdaptiveController
from foredraft_verifier.spec_decode.speculator import Speculator
from foredraft_verifier.verifier import Verifier

START, END, THINK, NEWLINE, SYSTEM, USER, ASSISTANT, FIRST_WORD = range(8)
ANCHORS = Anchors(frozenset({START, END}), frozenset({THINK}))
ANSWER_TOKENS = 16


def chat(system: Sequence[int], document: Sequence[int], question: Sequence[int]) -> list[int]:
    """As Qwen3.5's template writes it."""
    return [
        *(START, SYSTEM, NEWLINE, *system, END, NEWLINE),
        *(START, USER, NEWLINE, *document, NEWLINE, *question, END, NEWLINE),
        *(START, ASSISTANT, NEWLINE, THINK, NEWLINE),
    ]


def ask(verifier: Verifier, prompt: list[int], scope: bytes) -> tuple[float, int, list[int]]:
    """Returns the seconds until the first token, the tokens that were computed for it, and the answer."""
    times: list[float] = []

    def take(output: StepOutput | ForedraftError) -> None:
        times.append(time.perf_counter() - started)

    started, seq_data = (
        time.perf_counter(),
        SequenceData(prompt[:], len(prompt), SamplingParams(temperature=0), scope),
    )
    verifier.add(request := Request(seq_data, ANSWER_TOKENS, take, anchors=ANCHORS))
    while verifier.step():
        pass
    return times[0], len(prompt) - (request.cached_tokens or 0), seq_data.tokens[len(prompt) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4000, help="Of the document.")
    parser.add_argument("--question-tokens", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3, help="Each has a new document.")
    parser.add_argument("--layers", type=int, default=QWEN3_5_08B["num_hidden_layers"])
    parser.add_argument("--vocab-size", type=int, default=QWEN3_5_08B["vocab_size"])
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    shape = {**QWEN3_5_08B, "num_hidden_layers": options.layers, "vocab_size": options.vocab_size}
    backend = create_backend(choose_backend(Compute(None, None, None, None, device=options.device)))
    blocks = ModelConfig.parse(shape).cache.blocks_for(4 * options.tokens)
    runner, metrics = load(shape, backend, blocks, backend.device), VerifierMetrics()
    controller = AdaptiveController(StepCosts.measure(runner))
    speculator = Speculator(controller, options.vocab_size, LookupProposer(), None, metrics)
    verifier = Verifier(runner, speculator, *choose_batch(runner.on_gpu, None), metrics)
    generator, gains = random.Random(0), []

    def words(count: int) -> list[int]:
        return generator.choices(range(FIRST_WORD, options.vocab_size), k=count)

    for _ in range(options.rounds):
        system, document = words(20), words(options.tokens)
        first, second = (chat(system, document, words(options.question_tokens)) for _ in range(2))
        cold_seconds, cold_tokens, expected = ask(verifier, second, b"cold")
        ask(verifier, first, b"warm")
        seconds, tokens, answer = ask(verifier, second, b"warm")
        gains.append(cold_seconds / seconds)
        print(
            f"cold: {cold_tokens} tokens in {cold_seconds:.3f} s; second: {tokens} tokens in {seconds:.3f} s;"
            f" {gains[-1]:.1f}x sooner, {'the same' if answer == expected else 'DIFFERENT'} text"
        )
    print(f"median: {statistics.median(gains):.1f}x sooner")


if __name__ == "__main__":
    main()
