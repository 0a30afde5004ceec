"""The training step, evaluation on held-out completions, and saved state."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from foredraft.errors import SetupError
from foredraft_drafter.training.corpus import Entry
from foredraft_drafter.training.example import TrainingExample, Vocabulary
from foredraft_drafter.training.initialisation import choose_vocabulary, initialise
from foredraft_drafter.training.network import Network
from foredraft_drafter.training.recipe import Recipe
from foredraft_drafter.training.records import write_record
from foredraft_drafter.training.soap import Soap
from foredraft_drafter.training.target import TargetTables
from foredraft_drafter.training.training_group import TrainingGroup

# A matrix's learning rate, in units of its weights' first size.
_MATRIX_RATE = 0.06
_VECTOR_RATE = 0.01
_WARM_UP_STEPS = 15
# The share of the run over which the rate falls to zero.
_DECAY_SHARE = 0.6
# Blocks start at half size, since the first draft tokens count the most, and are full size by this share.
_BLOCK_GROWTH_SHARE = 0.8
# The auxiliary attention loss has faded out by this share of the run, or by this step.
_GUIDED_SHARE, _GUIDED_STEPS = 0.7, 1000
_INIT_TOKENS_PER_CHANNEL = 24


@dataclass
class History:
    """`curve` holds the step, the seconds and the held-out tokens a step of each measurement."""

    step: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    curve: list[tuple[int, float, float]] = field(default_factory=list)


@lru_cache(maxsize=2)
def _shuffled(count: int, epoch: int) -> list[int]:
    return random.Random(epoch).sample(range(count), count)


class Trainer:
    """Every rank makes every call. A step's data depends only on the step's number."""

    def __init__(
        self,
        recipe: Recipe,
        tables: TargetTables,
        group: TrainingGroup,
        train_set: Sequence[Entry],
        held_out: Sequence[Entry],
        read_captured_layers: Callable[[Entry], Tensor],
    ) -> None:
        self._recipe = recipe
        self._tables = tables
        self._group = group
        self._train_set = train_set
        self._held_out = held_out
        self._read_captured_layers = read_captured_layers
        self.batch_size = -(-recipe.answers // group.size) * group.size
        self.history = History()
        self.vocabulary = Vocabulary(torch.empty(0), 0)
        with group.device:
            self.network = Network(recipe.shape)
        self._optimiser = Soap(dict(self.network.named_parameters()), group)

    def _captured_layers(self, entry: Entry) -> Tensor:
        return torch.unflatten(
            self._read_captured_layers(entry).to(self._group.device), 1, (-1, self._recipe.shape.hidden_size)
        )

    def _example(self, entry: Entry) -> TrainingExample:
        tokens = entry.tokens.to(self._group.device)
        return TrainingExample(
            tokens, entry.prompt_length, self._captured_layers(entry), self._tables, self.vocabulary
        )

    def begin(self) -> None:
        self.vocabulary = choose_vocabulary(self._train_set, self._tables)
        tokens, captured_layers, room = [], [], _INIT_TOKENS_PER_CHANNEL * self._recipe.shape.hidden_size
        for entry in self._train_set:
            captured_layers.append(self._captured_layers(entry)[:room, :-1])
            tokens.append(entry.tokens[: len(captured_layers[-1])].to(self._group.device))
            if (room := room - len(captured_layers[-1])) == 0:
                break
        torch.manual_seed(0)
        initialise(
            self.network,
            torch.cat(tokens),
            torch.cat(captured_layers),
            self._tables,
            self.vocabulary.shortlist,
        )
        self._group.broadcast((tensor, 0) for tensor in self.network.state_dict().values())

    def step(self, progress: float) -> float:
        """Takes how much of the run is done, from 0 to 1. Returns the loss of a block."""
        shape, step = self._recipe.shape, self.history.step
        width = max(2, round(shape.block_size * min(1.0, 0.5 + 0.5 * progress / _BLOCK_GROWTH_SHARE)))
        guidance = 1 - max(progress / _GUIDED_SHARE, step / _GUIDED_STEPS)
        self.network.zero_grad()
        loss, blocks = torch.zeros((), device=self._group.device), 0
        for sample_index in self._group.share(range(step * self.batch_size, (step + 1) * self.batch_size)):
            epoch, offset = divmod(sample_index, len(self._train_set))
            example = self._example(self._train_set[_shuffled(len(self._train_set), epoch)[offset]])
            count = len(example.anchors)
            chosen = random.Random(sample_index).sample(
                range(count), min(count, max(1, self._recipe.rows // width))
            )
            part, attention_loss = example.loss(
                self.network, example.anchors[chosen], width, guided=guidance > 0
            )
            torch.autograd.backward(
                (part + guidance * attention_loss) * width / (self._recipe.rows * self.batch_size)
            )
            loss, blocks = loss + part.detach(), blocks + len(chosen)
        self._group.all_reduce(weight.grad for weight in self.network.parameters() if weight.grad is not None)
        if not torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0).isfinite():
            raise SetupError(f"training diverged at step {step}: a gradient is not finite")
        rate = min((step + 1) / _WARM_UP_STEPS, 1.0, (1 - progress) / _DECAY_SHARE)
        self._optimiser.step(step, rate * _MATRIX_RATE * shape.hidden_size**-0.5, rate * _VECTOR_RATE)
        self.history.step += 1
        total, all_blocks = self._group.total(float(loss), blocks)
        return total / all_blocks

    def measure(self) -> float:
        """The mean acceptance length on the held-out completions, with whole chains verified."""
        tokens = steps = 0
        at_once = max(1, self._recipe.rows // self._recipe.shape.block_size)
        for entry in self._group.share(self._held_out):
            example = self._example(entry)
            tokens, steps = tokens + len(example.anchors), steps + example.count_steps(self.network, at_once)
        all_tokens, all_steps = self._group.total(tokens, steps)
        return all_tokens / all_steps

    def _tensors(self) -> dict[str, Tensor]:
        return dict(self.network.state_dict()) | self._optimiser.gather_state()

    def save(self, path: Path, made_for: Mapping[str, Any]) -> None:
        notes = {"history": asdict(self.history), "mask_token": self.vocabulary.mask_token}
        tensors = self._tensors() | {"shortlist": self.vocabulary.shortlist}
        if self._group.is_main:
            write_record(path, tensors, made_for, notes)

    def resume(self, path: Path, notes: Mapping[str, Any]) -> None:
        with safe_open(path, "pt") as file:
            self.vocabulary = Vocabulary(
                file.get_tensor("shortlist").to(self._group.device), notes["mask_token"]
            )
            for name, tensor in self._tensors().items():
                tensor.copy_(file.get_tensor(name))
        self.history = History(**notes["history"])
