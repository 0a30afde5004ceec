"""Reads PEFT's adapter_config.json, and refuses what is not implemented."""

import math
from pathlib import Path
from typing import Any, NoReturn

import regex

from foredraft.errors import SetupError
from foredraft_common.model_files import read_json

# Any of these makes an adapter more than a scaled product of two matrices, added to a projection.
_MUST_BE_UNSET = (
    *("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices", "target_parameters"),
    *("alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora", "arrow_config"),
    *("kasa_config", "monteclora_config"),
)
# The others, such as PiSSA, OLoRA and LoftQ, change the base model's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_MATCH_SECONDS = 1
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


class AdapterConfig:
    """Modules go by their full names, such as `model.layers.0.mlp.up_proj`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = values = {name: value for name, value in read_json(path).items() if value is not None}
        for name, only in (("peft_type", "LORA"), ("task_type", "CAUSAL_LM"), ("bias", "none")):
            if values.get(name, only) != only:
                self._refuse(name, f"only {only!r} is implemented")
        for name in _MUST_BE_UNSET:
            if values.get(name):
                self._refuse(name, "that is not implemented. Merge the adapter into its model to serve it")
        if values.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            self._refuse(
                "init_lora_weights",
                "that changes the base model. Convert the adapter with save_pretrained's "
                "path_initial_model_for_weight_conversion, or merge it into its model",
            )
        if not isinstance(values.get("use_rslora", False), bool):
            self._reject("use_rslora", "true or false")

    def targets(self, module: str) -> bool:
        """Whether PEFT would adapt this projection."""
        targets = self._values.get("target_modules", ["q_proj", "v_proj"])
        if self._selects("exclude_modules", self._values.get("exclude_modules", []), module):
            return False
        if targets != "all-linear" and not self._selects("target_modules", targets, module):
            return False
        layers = self._values.get("layers_to_transform", [])
        layers = layers if isinstance(layers, list) else [layers]
        # A full name in the list counts in any layer.
        return not layers or module in targets or int(module.split(".")[2]) in layers

    def rank(self, module: str) -> int:
        name, rank = self._setting(module, "rank_pattern", "r", _DEFAULT_RANK)
        if type(rank) is not int or rank < 1:
            self._reject(name, "a positive integer" if name == "r" else "an object of positive integers")
        return rank

    def scale(self, module: str) -> float:
        name, alpha = self._setting(module, "alpha_pattern", "lora_alpha", _DEFAULT_ALPHA)
        if type(alpha) not in (int, float) or not abs(alpha) < 2**32:
            self._reject(name, "a number" if name == "lora_alpha" else "an object of numbers")
        rank = self.rank(module)
        return float(alpha) / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def _setting(self, module: str, overrides: str, plain: str, default: int) -> tuple[str, Any]:
        """Returns the field that applies to a module, and its value there."""
        patterns = self._values.get(overrides, {})
        if not isinstance(patterns, dict):
            self._reject(overrides, "an object")
        for pattern, value in patterns.items():
            if self._matches(overrides, rf"(.*\.)?({pattern})", module):
                return overrides, value
        return plain, self._values.get(plain, default)

    def _selects(self, name: str, selection: object, module: str) -> bool:
        if isinstance(selection, str):
            return self._matches(name, selection, module)
        if not isinstance(selection, list):
            self._reject(name, "a list of names or a regular expression")
        return any(f".{module}".endswith(f".{ending}") for ending in selection)

    def _matches(self, name: str, pattern: str, module: str) -> bool:
        try:
            # Not `re`, which would hold the GIL for as long as a pattern backtracks.
            return bool(regex.fullmatch(pattern, module, concurrent=True, timeout=_MATCH_SECONDS))
        except (regex.error, TimeoutError, OverflowError, RecursionError) as error:
            self._reject(name, f"made of valid and quick regular expressions ({error})")

    def _refuse(self, name: str, why: str) -> NoReturn:
        raise SetupError(
            f"unsupported option in {self._path}: {name} is {self._values[name]!r}, and {why}",
            reason="UNSUPPORTED_OPTION",
        )

    def _reject(self, name: str, wanted: str) -> NoReturn:
        raise SetupError(
            f"{name} in {self._path} must be {wanted}, got {self._values.get(name)!r}", reason="BAD_ADAPTER"
        )
