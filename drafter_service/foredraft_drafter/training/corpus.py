"""The completions on disk, several to a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from foredraft_drafter.training.answering import Completion
from foredraft_drafter.training.records import read_notes, write_record


@dataclass(frozen=True)
class Entry:
    index: int
    tokens: torch.Tensor
    prompt_length: int
    # The file that holds its captured layers, if they were kept.
    captured_layers_file: Path | None

    def stored_captured_layers(self) -> torch.Tensor:
        with safe_open(self.captured_layers_file, "pt") as file:
            captured_layers: torch.Tensor = file.get_tensor(f"taps.{self.index}")
        return captured_layers


class Corpus:
    """Several processes may add to one folder, each for its own prompts."""

    def __init__(self, folder: Path, made_for: Mapping[str, Any]) -> None:
        self._folder = folder
        self._made_for = made_for
        self._known: set[Path] = set()
        self.entries: dict[int, Entry] = {}
        self.refresh()

    def refresh(self) -> None:
        for path in sorted(set(self._folder.glob("answers-*.safetensors")) - self._known):
            notes = read_notes(path, self._made_for, f"choose another --out, or delete {self._folder}")
            captured_layers_file = path if notes["taps"] else None
            with safe_open(path, "pt") as file:
                for index, prompt_length in notes["prompt_lengths"].items():
                    tokens = file.get_tensor(f"tokens.{index}").long()
                    self.entries[int(index)] = Entry(int(index), tokens, prompt_length, captured_layers_file)
            self._known.add(path)

    def add(self, answers: Sequence[Completion], *, with_captured_layers: bool) -> None:
        tensors = {f"tokens.{one.index}": one.tokens.int() for one in answers}
        if with_captured_layers:
            tensors |= {f"taps.{one.index}": one.captured_layers for one in answers}
        notes = {
            "prompt_lengths": {one.index: one.prompt_length for one in answers},
            "taps": with_captured_layers,
        }
        path = self._folder / f"answers-{answers[0].index:07}.safetensors"
        write_record(path, tensors, self._made_for, notes)
