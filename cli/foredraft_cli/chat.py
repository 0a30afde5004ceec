"""`foredraft chat`."""

import os
import sys
from contextlib import suppress
from typing import Annotated

import typer

from foredraft import Client, ForedraftError, Options
from foredraft_cli import flags
from foredraft_cli.display import describe_speed, show_chunk


def _answer(client: Client, messages: list[dict[str, str]], options: Options, colour: bool) -> str | None:
    try:
        with client.stream(messages, **options) as stream:
            for chunk in stream:
                show_chunk(chunk, colour)
            completion = stream.result()
    except KeyboardInterrupt:
        print("\n[cancelled]")
        return None
    except ForedraftError as error:
        hint = "; /clear starts afresh" if error.reason == "PROMPT_TOO_LONG" else ""
        print(f"error: {error}{hint}", file=sys.stderr)
        return None
    print(f"\n[{describe_speed(completion)}]")
    return completion.text


def chat(
    address: flags.Address = flags.ADDRESS,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    model: flags.ServedModel = None,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    seed: flags.Seed = None,
    speculation: flags.SpeculationMode = flags.Speculation.auto,
    color: Annotated[
        bool | None,
        typer.Option(
            "--color/--no-color", help="Show accepted draft tokens in green. Default: on a terminal."
        ),
    ] = None,
) -> None:
    """Talk to the model."""
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") if color is None else color
    options = Options(
        model=model, max_tokens=max_tokens, temperature=temperature, seed=seed, speculation=speculation.value
    )
    options["logprobs"] = 0 if colour else None
    opening = [{"role": "system", "content": system}] if system else []
    with suppress(ImportError):
        import readline  # noqa: F401  Gives `input` line editing and history.

    with Client(address) as client, suppress(EOFError, KeyboardInterrupt):
        print(f"Chatting with {model or client.model_info().model}. /clear starts afresh; Ctrl-D leaves.")
        messages = opening
        while True:
            line = input("\n> ")
            if line.strip() == "/clear":
                messages = opening
            elif line.strip():
                asked = [*messages, {"role": "user", "content": line}]
                if (text := _answer(client, asked, options, colour)) is not None:
                    messages = [*asked, {"role": "assistant", "content": text}]
    print()
