"""A whole run: generation, training and export, resumed from wherever an earlier run stopped."""

import fcntl
import gc
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from foredraft.errors import SetupError
from foredraft_drafter.training.answering import load_engine, recompute_captured_layers
from foredraft_drafter.training.collecting import collect_completions, plan_prompts
from foredraft_drafter.training.corpus import Corpus, Entry
from foredraft_drafter.training.export import export
from foredraft_drafter.training.recipe import choose_recipe
from foredraft_drafter.training.records import read_notes
from foredraft_drafter.training.target import TargetTables, engine_captured_layers
from foredraft_drafter.training.trainer import History, Trainer
from foredraft_drafter.training.training_group import TrainingGroup, join_group
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.config import ModelConfig

_log = logging.getLogger(__name__)
_EPOCHS = 6
_EVALUATIONS = 4
_REPORT_SECONDS = 30
# The state is stored this often, or more rarely if that would take more than its share of the time.
_SAVE_SECONDS, _SAVE_SHARE = 60, 0.02


@dataclass(frozen=True)
class TrainingArguments:
    """The command's flags. None stands for the default."""

    name: str
    target: Path
    out: Path
    choice: BackendChoice
    max_tokens: int
    limit: int | None = None
    layers: int | None = None
    block_size: int | None = None
    steps: int | None = None
    minutes: float | None = None


def train_drafter(args: TrainingArguments, prompts: Sequence[Sequence[int]]) -> History:
    config = ModelConfig.read(args.target)
    recipe = choose_recipe(config, args.layers, args.block_size)
    prompt_set = plan_prompts(args.target, prompts, args.max_tokens, args.limit)
    folder = _make_folder(args.out)
    corpus = Corpus(folder, prompt_set.made_for)
    state = folder / "state.safetensors"
    shape = asdict(recipe.shape)
    # Its name in saved training state.
    shape["taps"] = shape.pop("captured_layers")
    made_for = prompt_set.made_for | {f"a drafter with {key}": one for key, one in shape.items()}
    remedy = "choose another --out, or delete that file to train anew on the stored answers"
    notes = read_notes(state, made_for, remedy) if state.exists() else None
    with join_group(torch.device(args.choice.device)) as group, _lock_folder(folder, group):
        tables = TargetTables.read(args.target, config, group.device)
        collect_completions(args.target, args.choice, prompt_set, corpus, group)
        # The engine's cache took much of the memory.
        gc.collect()
        torch.cuda.empty_cache()
        entries = [corpus.entries[index] for index in range(len(prompt_set.prompts))]
        held_out, train_set = (
            _draftable(entries[: prompt_set.held_out]),
            _draftable(entries[prompt_set.held_out :]),
        )
        trainer = Trainer(recipe, tables, group, train_set, held_out, _capture_reader(args, config, entries))
        torch.set_num_threads(args.choice.threads)
        if group.device.type == "cuda":
            torch.set_float32_matmul_precision("high")
        if notes:
            trainer.resume(state, notes)
        else:
            trainer.begin()
        if group.is_main:
            _log.info(
                "training %.1f million weights on %d answers of %d tokens, from step %d; %d are held out",
                sum(weight.numel() for weight in trainer.network.parameters()) / 1e6,
                *(len(train_set), sum(len(one.tokens) - one.prompt_length for one in train_set)),
                *(trainer.history.step, len(held_out)),
            )
        default = math.inf if args.minutes else math.ceil(_EPOCHS * len(train_set) / trainer.batch_size)
        seconds = args.minutes * 60 if args.minutes else math.inf
        _train(trainer, group, args.steps or default, seconds, lambda: trainer.save(state, made_for))
        if group.is_main:
            export(args.out, trainer.network, trainer.vocabulary, args.name, config, tables)
            _log.info("wrote the drafter to %s", args.out)
        group.barrier()
    return trainer.history


def _make_folder(out: Path) -> Path:
    folder = out / "training"
    # In this order, because another rank may be making the folder.
    if any((out / name).exists() for name in ("config.json", "model.safetensors")) and not folder.is_dir():
        raise SetupError(f"{out} holds a model, and no run to resume: choose another --out")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lock").touch()
    except OSError as error:
        raise SetupError(f"cannot write to {folder}: {error.strerror}") from error
    return folder


@contextmanager
def _lock_folder(folder: Path, group: TrainingGroup) -> Iterator[None]:
    with (folder / "lock").open("w") as file:
        try:
            if group.is_main:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another run is using {folder}") from None
        except OSError as error:
            _log.warning("cannot lock %s (%s): start no other run on it", folder, error.strerror)
        yield


def _draftable(entries: Sequence[Entry]) -> list[Entry]:
    if found := [entry for entry in entries if len(entry.tokens) - entry.prompt_length > 1]:
        return found
    raise SetupError("the target ends its answers at their first token, so there is nothing to draft")


def _capture_reader(
    args: TrainingArguments, config: ModelConfig, entries: Sequence[Entry]
) -> Callable[[Entry], torch.Tensor]:
    if all(entry.captured_layers_file for entry in entries):
        return Entry.stored_captured_layers
    longest = max(len(entry.tokens) for entry in entries)
    runner = load_engine(args.target, args.choice, engine_captured_layers(config), longest, 1)
    return lambda entry: (
        entry.stored_captured_layers()
        if entry.captured_layers_file
        else recompute_captured_layers(runner, entry.tokens[:-1].tolist())
    )


def _train(
    trainer: Trainer, group: TrainingGroup, steps: float, seconds: float, save: Callable[[], None]
) -> None:
    """Ends at whichever limit comes first. The time of earlier runs counts."""
    history = trainer.history
    began, cpu_began, earlier_cpu = (
        time.monotonic() - history.seconds,
        time.process_time(),
        history.cpu_seconds,
    )
    report_at, save_at = history.seconds + _REPORT_SECONDS, history.seconds + _SAVE_SECONDS
    losses: list[float] = []

    def share(step: int, elapsed: float) -> float:
        return min(1.0, max(step / steps, elapsed / seconds))

    while True:
        progress = share(history.step, history.seconds)
        last_evaluated = share(*history.curve[-1][:2]) if history.curve else -1
        evaluating = int(progress * _EVALUATIONS) > int(last_evaluated * _EVALUATIONS)
        if evaluating:
            history.curve.append((history.step, history.seconds, trainer.measure()))
        if group.is_main and (evaluating or history.seconds >= report_at):
            facts = [f"step {history.step}", f"{progress:.0%}"]
            facts.append(f"{history.seconds:.0f} s ({history.cpu_seconds:.0f} s of CPU)")
            facts += [f"loss {sum(losses) / len(losses):.3f}"] if losses else []
            facts += [f"held out {history.curve[-1][2]:.3f} tokens a step"] if evaluating else []
            _log.info("%s", ", ".join(facts))
            report_at, losses = history.seconds + _REPORT_SECONDS, []
        if evaluating or history.seconds >= save_at:
            before = time.monotonic()
            save()
            save_at = history.seconds + max(
                _SAVE_SECONDS, group.from_main(time.monotonic() - before) / _SAVE_SHARE
            )
        if progress == 1:
            return
        losses.append(trainer.step(progress))
        history.seconds = group.from_main(time.monotonic() - began)
        history.cpu_seconds = earlier_cpu + group.total(time.process_time() - cpu_began)[0]
