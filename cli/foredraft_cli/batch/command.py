"""The command, and its progress."""

import asyncio
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from foredraft.errors import SetupError
from foredraft_cli import flags
from foredraft_cli.batch.input_file import InputFile, read_input
from foredraft_cli.batch.output_file import OutputFile, open_output
from foredraft_cli.batch.sender import Sender
from foredraft_cli.supervisor import say

_LOG_SECONDS = 10


def _check_address(address: str) -> str:
    return address if address.startswith(("http://", "https://")) else flags.check_address(address)


def _tally(output: OutputFile, total: int) -> str:
    return f"{len(output.done)} of {total} done, {len(output.failed)} of them failed"


async def _show_progress(output: OutputFile, total: int, sender: Sender) -> NoReturn:
    started, before, on_terminal = time.monotonic(), len(output.done), sys.stderr.isatty()
    while True:
        text = _tally(output, total)
        if rate := (len(output.done) - before) / (time.monotonic() - started):
            text += f", {rate:.1f} a second, {timedelta(seconds=int((total - len(output.done)) / rate))} left"
        if on_terminal:
            text += ", backing off" if sender.obstacle else ""
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            say(f"{text}; backing off: {sender.obstacle}" if sender.obstacle else text)
        await asyncio.sleep(0.5 if on_terminal else _LOG_SECONDS)


async def _run(requests: InputFile, output: OutputFile, address: str, concurrency: int, retry: int) -> None:
    left = [line for line in requests.lines if line.index not in output.done]
    if not left:
        return
    sender = await asyncio.to_thread(Sender, address, retry)
    for line in left:
        if line.error:
            output.add(line, None, line.error)
    progress = asyncio.create_task(_show_progress(output, len(requests.lines), sender))
    try:
        await sender.send((line for line in left if not line.error), output, concurrency)
    finally:
        progress.cancel()


def batch(
    file: Annotated[Path, typer.Argument(metavar="IN", help="Requests in OpenAI's batch format.")],
    out: Annotated[Path, typer.Option(help="The file of results. If it has some, the run resumes.")],
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT|URL", callback=_check_address, help="The router, or its URL.")
    ] = flags.ADDRESS,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="The most requests at once.")] = 128,
    retry_timeout: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Stop if the cluster refuses everything this long.")
    ] = 600,
) -> None:
    """Run a file of requests at batch priority. The same command resumes it."""
    requests = read_input(file)
    if out.exists() and out.samefile(file):
        raise SetupError("--out is the input file")
    with open_output(out, requests) as output:
        try:
            asyncio.run(_run(requests, output, address, concurrency, retry_timeout))
        finally:
            total = len(requests.lines)
            clear = "\r\x1b[K" if sys.stderr.isatty() else ""
            advice = "Run the same command to resume" if len(output.done) < total else f"See {out}"
            say(f"{clear}{_tally(output, total)}. {advice}")
