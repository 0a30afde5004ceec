"""`foredraft generate`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from foredraft import Client, InvalidRequestError
from foredraft_cli import flags
from foredraft_cli.display import show


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"standard input is not UTF-8: {error}") from None


def generate(
    prompt: Annotated[str, typer.Argument(help="The user's message, or - to read standard input.")],
    address: flags.Address = flags.ADDRESS,
    model: flags.ServedModel = None,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    seed: flags.Seed = None,
    speculation: flags.SpeculationMode = flags.Speculation.auto,
    as_json: flags.Json = False,
) -> None:
    """Answer one chat message."""
    messages = [{"role": "user", "content": _read_standard_input() if prompt == "-" else prompt}]
    with Client(address) as client:
        stream = client.stream(
            messages,
            model=model,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            speculation=speculation.value,
        )
        if not as_json:
            for chunk in stream:
                show(chunk.text)
            print()
            return
        answer = stream.result()
    report = {
        "text": answer.text,
        "token_ids": answer.token_ids,
        "finish_reason": answer.finish_reason,
        "usage": asdict(answer.usage),
        "speculation": asdict(answer.speculation),
        "timing": asdict(answer.timing),
        "seed": answer.seed,
    }
    print(json.dumps(report))
