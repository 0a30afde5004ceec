"""The `foredraft` command."""

import io
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from foredraft.errors import ForedraftError
from foredraft_cli import (
    autoscaler,
    calibrate,
    calls,
    chat,
    controls,
    lora,
    prepare,
    roles,
    serve,
    status,
    train_drafter,
)
from foredraft_cli.batch import command as batch
from foredraft_cli.bench import command as bench
from foredraft_cli.doctor import command as doctor
from foredraft_cli.simulate import command as simulate
from foredraft_cli.vllm_flags import VllmSpellings

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
_LIKE_VLLM = (serve.serve, roles.router, roles.verifier, roles.drafter)
for _command in (
    serve.serve,
    calls.generate,
    chat.chat,
    batch.batch,
    status.status,
    controls.cancel,
    controls.switch,
    bench.bench,
    simulate.simulate,
    calibrate.calibrate,
    roles.router,
    roles.drafter,
    roles.verifier,
    autoscaler.autoscaler,
    doctor.doctor,
    train_drafter.train_drafter,
):
    app.command(cls=VllmSpellings if _command in _LIKE_VLLM else None)(_command)
app.add_typer(lora.app, name="lora")
app.command(hidden=True)(prepare.prepare)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("foredraft"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serves language models with speculative decoding that changes the speed, never the text."""


def main() -> None:
    # Neither library's threads have work here, and idle ones would spin against the kernels'.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="foredraft")
    except ForedraftError as error:
        sys.exit(f"error: {error}")
