"""`foredraft calibrate`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from foredraft.errors import SetupError
from foredraft_cli import flags
from foredraft_common.model_files import locate, read_tokenizer
from foredraft_engine.config import ModelConfig
from foredraft_engine.kv_budget import uniform_attention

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
    # The config and the tokenizer are checked before any weights download.
    small_files = locate(model, weights=False, revision=revision)
    config = ModelConfig.read(small_files)
    uniform_attention(config)
    token_ids = _read_tokens(text, small_files, tokens)
    from foredraft_cli.loading import Compute, choose_backend
    from foredraft_engine.backends.factory import count_blocks, create_backend
    from foredraft_engine.eviction import calibration

    choice = choose_backend(Compute(backend, None, threads, None, device=device))
    chosen = create_backend(choice)
    try:
        count_blocks(config, choice, calibration.passage_tokens(config))
    except SetupError as error:
        raise SetupError(
            f"calibration loads the whole model on one device, and {choice.device} has too little memory for "
            f"its {config.weight_bytes() / 1e9:.1f} GB of weights and a passage's keys and values"
        ) from error
    statistics = calibration.calibrate(
        locate(model, weights=True, revision=revision),
        chosen,
        token_ids,
        lambda done, total: print(f"read {done} of {total} tokens", file=sys.stderr),
    )
    try:
        output.write_bytes(statistics.to_bytes())
    except OSError as error:
        raise SetupError(f"cannot write {output}: {error}") from error
    print(f"wrote {output}; serve with --kv-budget N --kv-statistics {output}")
