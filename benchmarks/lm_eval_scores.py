"""Compares the log-likelihoods that lm-evaluation-harness gets from `foredraft serve` with transformers'.

It needs `lm-eval[api]`. The task is a few questions of its own, with up to three others as examples.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import lm_eval
import torch
from local_cluster import running
from transformers import AutoModelForCausalLM, AutoTokenizer

# The first answer is right.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Lyon", "Berlin", "the city of Marseille"],
    "Which gas do plants take from the air?": ["carbon dioxide", "helium", "neon", "water vapour"],
    "What is 12 times 12?": ["144", "124", "1,212", "one hundred"],
    "Which planet is the largest?": ["Jupiter", "Mars", "the Earth", "Mercury, by a wide margin"],
    "How do Germans write Cologne?": ["Köln", "Kølle", "Colonia", "科隆"],
    "What does len([1, 2, 3]) return in Python?": ["3", "[1, 2, 3]", "None", "an IndexError"],
    "At what temperature does water boil?": ["100 °C", "0 °C", "37 °C", "451 °F"],
    "Who wrote Hamlet?": ["William Shakespeare", "Jane Austen", "Homer", "Miguel de Cervantes"],
    "Why is the sky blue?": ["Air scatters blue light most", "It mirrors the sea", "Ozone", "It is cold"],
    "Which animal is a mammal?": ["the whale", "the shark", "the penguin", "the octopus 🐙"],
}
Pair = tuple[str, str]


def harness_scores(model: str, url: str, *, tokenized: bool) -> dict[Pair, float]:
    """By context and continuation."""
    with tempfile.TemporaryDirectory() as folder:
        rows, examples = [], [f"Question: {one}\nAnswer: {all_[0]}\n\n" for one, all_ in QUESTIONS.items()]
        for index, (question, choices) in enumerate(QUESTIONS.items()):
            context = "".join(examples[max(0, index - 3) : index]) + f"Question: {question}\nAnswer:"
            rows.append(json.dumps({"context": context, "choices": choices}))
        (data := Path(folder) / "questions.jsonl").write_text("\n".join(rows))
        task = {
            "task": "questions",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": folder},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "context",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        }
        arguments = {"model": model, "base_url": f"{url}/v1/completions", "tokenized_requests": tokenized}
        results = lm_eval.simple_evaluate("local-completions", arguments, [task], batch_size=4)
    return {
        (context, continuation): score
        for sample in results["samples"]["questions"]
        for (context, continuation), (score, _) in zip(
            sample["arguments"], sample["filtered_resps"], strict=True
        )
    }


@torch.no_grad()
def transformers_scores(name: str, pairs: Sequence[Pair], dtype: torch.dtype) -> dict[Pair, float]:
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype),
    )
    scores = {}
    for context, continuation in pairs:
        tokens = torch.tensor(tokenizer.encode(context + continuation))
        logprobs = model(tokens[None, :-1]).logits[0].float().log_softmax(-1).gather(1, tokens[1:, None])
        scores[context, continuation] = float(logprobs[len(tokenizer.encode(context)) - 1 :].sum())
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with running(
        "serve", model, "--port=0", "--http-port=0", ready=r"(http://\S+) \(HTTP\)", seconds=600
    ) as url:
        found = {
            "harness, token ids": harness_scores(model, url, tokenized=True),
            "harness, text": harness_scores(model, url, tokenized=False),
        }
    pairs = list(found["harness, text"])
    exact = transformers_scores(model, pairs, torch.float32)
    found["transformers, bfloat16"] = transformers_scores(model, pairs, torch.bfloat16)
    print(f"{len(pairs)} log-likelihoods from {min(exact.values()):.1f} to {max(exact.values()):.1f}")
    print("Differences from transformers in float32:")
    for name, scores in found.items():
        errors = [abs(scores[pair] - exact[pair]) for pair in pairs]
        print(f"  {name}: mean {sum(errors) / len(errors):.4f}, largest {max(errors):.4f}")


if __name__ == "__main__":
    main()
