"""`foredraft train-drafter`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from foredraft.errors import InvalidRequestError, SetupError
from foredraft.requests import build_request
from foredraft_cli import flags, role_process
from foredraft_cli.bench.prompts import read_prompts
from foredraft_common.model_files import locate
from foredraft_engine.config import ModelConfig
from foredraft_engine.machine import count_cores

if TYPE_CHECKING:
    from foredraft_engine.backends.choice import BackendChoice

_log = logging.getLogger(__name__)


def _encode(path: Path, target: Path) -> list[list[int]]:
    """Gives the tokens that a router would send to a verifier."""
    from foredraft_router.inputs.prompts import PromptEncoder

    prompts, context = read_prompts(path, (), None), ModelConfig.read(target).context_length
    encoder = PromptEncoder(target)
    encoded, causes = [], []
    for prompt in prompts:
        try:
            if isinstance(prompt.content, str):
                tokens = encoder.encode_text(prompt.content, context)
            else:
                tokens = encoder.encode_chat(build_request(prompt.content, {}).chat, context)
        except InvalidRequestError as error:
            causes.append(str(error))
            continue
        if 0 < len(tokens) < context:
            encoded.append(tokens)
        else:
            causes.append(f"it has {len(tokens)} tokens, and the context holds {context}")
    if not encoded:
        raise SetupError(f"no prompt in {path} can be answered; the first: {causes[0]}")
    if causes:
        _log.warning("%d prompts in %s are left out; the first: %s", len(causes), path, causes[0])
    return encoded


def _choose_backend(device: str, threads: int | None, weights: flags.Weights) -> "BackendChoice":
    """Under `torchrun`, each process takes its own GPU or its share of the cores."""
    import torch

    from foredraft_cli.loading import Compute, choose_backend
    from foredraft_drafter.training.training_group import local_rank_and_size

    local_rank, processes = local_rank_and_size()
    threads = threads or max(1, count_cores() // processes)
    choice = choose_backend(Compute(None, None, threads, None, weights, device))
    if not choice.on_gpu:
        return choice
    if ":" in choice.device and processes > 1:
        raise SetupError(f"--device {device} names one GPU, and each process needs one: pass --device cuda")
    index = int(choice.device.partition(":")[2] or local_rank)
    if index >= (gpus := torch.cuda.device_count()):
        raise SetupError(f"cannot train on cuda:{index}: torch {torch.__version__} sees {gpus} GPUs")
    return replace(choice, device=f"cuda:{index}")


def train_drafter(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A Hugging Face name or a folder.")],
    prompts: Annotated[
        Path, typer.Option(metavar="FILE", help='JSON lines, each with "messages" or "prompt".')
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the drafter, and what a run resumes from.")],
    limit: Annotated[
        int | None, typer.Option(min=1, help="Train on this many of the prompts. Default: all.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 1024,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Train for this many steps. Default: six passes, or --minutes.")
    ] = None,
    minutes: Annotated[
        int | None, typer.Option(min=1, max=10**7, help="Train for this long, once the answers are written.")
    ] = None,
    layers: Annotated[
        int | None, typer.Option(min=1, max=32, help="The drafter's. Default: 5, or 2 for a small target.")
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(
            min=2, max=64, help="One more than a draft's length. Default: 16, or 6 for a small target."
        ),
    ] = None,
    weights: Annotated[
        flags.Weights, typer.Option(help="How the target's weights are held while it answers.")
    ] = flags.Weights.bfloat16,
    device: flags.Device = "auto",
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Of each process. Default: its share of the cores.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="TARGET's branch, tag or commit.")] = None,
) -> None:
    """Train a DFlash drafter on a model's own answers. The same command resumes an interrupted run."""
    role_process.begin("train", flags.LogStyle.text, supervised=False)
    folder = locate(target, weights=True, revision=revision)
    encoded = _encode(prompts, folder)
    choice = _choose_backend(device, threads, weights)
    from foredraft_drafter.training import run

    job = run.TrainingArguments(
        target, folder, out, choice, max_tokens, limit, layers, block_size, steps, minutes
    )
    run.train_drafter(job, encoded)
