"""`foredraft calibrate`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from foredraft.errors import SetupError
from foredraft.model_files import locate, read_tokenizer
from foredraft_cli import flags

_FEWEST_TOKENS = 256
# No more of the file is read, for each token wanted.
_CHARACTERS_PER_TOKEN = 32


def _read_tokens(text: Path, folder: Path, count: int) -> list[int]:
    try:
        with text.open(encoding="utf-8") as file:
            content = file.read(count * _CHARACTERS_PER_TOKEN)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {text} as UTF-8 text: {error}") from error
    tokens: list[int] = read_tokenizer(folder).encode(content).ids[:count]
    if len(tokens) < _FEWEST_TOKENS:
        raise SetupError(f"{text} has {len(tokens)} tokens, and calibration needs at least {_FEWEST_TOKENS}")
    return tokens


def calibrate(
    model: flags.Model,
    text: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="Ordinary text, in UTF-8.")],
    output: Annotated[Path, typer.Option(dir_okay=False, help="The safetensors file to write.")],
    tokens: Annotated[
        int, typer.Option(min=_FEWEST_TOKENS, max=10**7, help="The most tokens of the text to read.")
    ] = 32768,
    revision: flags.Revision = None,
    threads: flags.Threads = None,
    device: flags.Device = "auto",
    backend: flags.Backend = None,
) -> None:
    """Measure a model's queries on a text, for --kv-statistics."""
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise SetupError(f"cannot write {output}: {output.parent} is not a folder that can be written")
    if output.exists() and output.samefile(text):
        raise SetupError("--output would overwrite --text")
    folder = locate(model, weights=True, revision=revision)
    token_ids = _read_tokens(text, folder, tokens)
    from foredraft_cli.loading import Compute, choose_backend
    from foredraft_engine.backends.factory import create_backend
    from foredraft_engine.eviction import calibration

    statistics = calibration.calibrate(
        folder,
        create_backend(choose_backend(Compute(backend, None, threads, None, device=device))),
        token_ids,
        lambda done, total: print(f"read {done} of {total} tokens", file=sys.stderr),
    )
    try:
        output.write_bytes(statistics.to_bytes())
    except OSError as error:
        raise SetupError(f"cannot write {output}: {error}") from error
    print(f"wrote {output}; serve with --kv-budget N --kv-statistics {output}")
