"""A whole run: the answers, the training and the checkpoint, from wherever an earlier run stopped."""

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
from foredraft_drafter.training.answering import load_engine, recompute_taps
from foredraft_drafter.training.collecting import collect_answers, plan_syllabus
from foredraft_drafter.training.corpus import Corpus, Entry
from foredraft_drafter.training.export import export
from foredraft_drafter.training.recipe import choose_recipe
from foredraft_drafter.training.records import read_notes
from foredraft_drafter.training.target import Tables, engine_taps
from foredraft_drafter.training.team import Team, join_team
from foredraft_drafter.training.trainer import History, Trainer
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.config import ModelConfig

_log = logging.getLogger(__name__)
_EPOCHS = 6
_MEASUREMENTS = 4
_REPORT_SECONDS = 30
# The state is stored this often, or more rarely if that would take more than its share of the time.
_SAVE_SECONDS, _SAVE_SHARE = 60, 0.02


@dataclass(frozen=True)
class Job:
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


def train_drafter(job: Job, prompts: Sequence[Sequence[int]]) -> History:
    config = ModelConfig.read(job.target)
    recipe = choose_recipe(config, job.layers, job.block_size)
    syllabus = plan_syllabus(job.target, prompts, job.max_tokens, job.limit)
    folder = _make_folder(job.out)
    corpus = Corpus(folder, syllabus.made_for)
    state = folder / "state.safetensors"
    made_for = syllabus.made_for | {f"a drafter with {key}": one for key, one in asdict(recipe.shape).items()}
    remedy = "choose another --out, or delete that file to train anew on the stored answers"
    notes = read_notes(state, made_for, remedy) if state.exists() else None
    with join_team(torch.device(job.choice.device)) as team, _claim(folder, team):
        tables = Tables.read(job.target, config, team.device)
        collect_answers(job.target, job.choice, syllabus, corpus, team)
        # The engine's cache took much of the memory.
        gc.collect()
        torch.cuda.empty_cache()
        entries = [corpus.entries[index] for index in range(len(syllabus.prompts))]
        held_out, taught = _draftable(entries[: syllabus.held_out]), _draftable(entries[syllabus.held_out :])
        trainer = Trainer(recipe, tables, team, taught, held_out, _tap_reader(job, config, entries))
        torch.set_num_threads(job.choice.threads)
        if team.device.type == "cuda":
            torch.set_float32_matmul_precision("high")
        if notes:
            trainer.resume(state, notes)
        else:
            trainer.begin()
        if team.leads:
            _log.info(
                "training %.1f million weights on %d answers of %d tokens, from step %d; %d are held out",
                sum(weight.numel() for weight in trainer.network.parameters()) / 1e6,
                *(len(taught), sum(len(one.tokens) - one.prompt_length for one in taught)),
                *(trainer.history.step, len(held_out)),
            )
        default = math.inf if job.minutes else math.ceil(_EPOCHS * len(taught) / trainer.answers_a_step)
        seconds = job.minutes * 60 if job.minutes else math.inf
        _train(trainer, team, job.steps or default, seconds, lambda: trainer.save(state, made_for))
        if team.leads:
            export(job.out, trainer.network, trainer.vocabulary, job.name, config, tables)
            _log.info("wrote the drafter to %s", job.out)
        team.meet()
    return trainer.history


def _make_folder(out: Path) -> Path:
    folder = out / "training"
    # In this order, because another process of the team may be making the folder.
    if any((out / name).exists() for name in ("config.json", "model.safetensors")) and not folder.is_dir():
        raise SetupError(f"{out} holds a model, and no run to resume: choose another --out")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lock").touch()
    except OSError as error:
        raise SetupError(f"cannot write to {folder}: {error.strerror}") from error
    return folder


@contextmanager
def _claim(folder: Path, team: Team) -> Iterator[None]:
    with (folder / "lock").open("w") as file:
        try:
            if team.leads:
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


def _tap_reader(job: Job, config: ModelConfig, entries: Sequence[Entry]) -> Callable[[Entry], torch.Tensor]:
    if all(entry.taps_file for entry in entries):
        return Entry.stored_taps
    longest = max(len(entry.tokens) for entry in entries)
    runner = load_engine(job.target, job.choice, engine_taps(config), longest, 1)
    return lambda entry: (
        entry.stored_taps() if entry.taps_file else recompute_taps(runner, entry.tokens[:-1].tolist())
    )


def _train(trainer: Trainer, team: Team, steps: float, seconds: float, save: Callable[[], None]) -> None:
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
        measured = share(*history.curve[-1][:2]) if history.curve else -1
        measuring = int(progress * _MEASUREMENTS) > int(measured * _MEASUREMENTS)
        if measuring:
            history.curve.append((history.step, history.seconds, trainer.measure()))
        if team.leads and (measuring or history.seconds >= report_at):
            facts = [f"step {history.step}", f"{progress:.0%}"]
            facts.append(f"{history.seconds:.0f} s ({history.cpu_seconds:.0f} s of CPU)")
            facts += [f"loss {sum(losses) / len(losses):.3f}"] if losses else []
            facts += [f"held out {history.curve[-1][2]:.3f} tokens a step"] if measuring else []
            _log.info("%s", ", ".join(facts))
            report_at, losses = history.seconds + _REPORT_SECONDS, []
        if measuring or history.seconds >= save_at:
            before = time.monotonic()
            save()
            save_at = history.seconds + max(
                _SAVE_SECONDS, team.leaders(time.monotonic() - before) / _SAVE_SHARE
            )
        if progress == 1:
            return
        losses.append(trainer.step(progress))
        history.seconds = team.leaders(time.monotonic() - began)
        history.cpu_seconds = earlier_cpu + team.total(time.process_time() - cpu_began)[0]
