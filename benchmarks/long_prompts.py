"""Prints prompts of 2,000 tokens, cut from a text file, to time prefill with `foredraft bench`."""

import argparse
import json
import sys
from pathlib import Path

from foredraft_common.model_files import locate, read_tokenizer

TOKENS = 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    given = parser.parse_args()
    tokenizer = read_tokenizer(locate(given.model, weights=False))
    tokens = tokenizer.encode(given.text.read_text(), add_special_tokens=False).ids
    if len(tokens) < TOKENS:
        sys.exit(f"{given.text} has {len(tokens)} tokens, and a prompt needs {TOKENS}")
    for end in range(TOKENS, len(tokens) + 1, TOKENS):
        print(json.dumps({"suite": "long", "prompt": tokenizer.decode(tokens[end - TOKENS : end])}))


if __name__ == "__main__":
    main()
