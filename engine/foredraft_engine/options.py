"""Typed access to the values in a config.json, with errors that name them."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from foredraft.errors import SetupError


class Options:
    """A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.source = source

    def integer(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.values.get(name, default)
        if type(value) is not int or value < least:
            self._reject(name, f"an integer of at least {least}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.values.get(name, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            self._reject(name, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.values.get(name, default)
        if not isinstance(value, bool):
            self._reject(name, "true or false")
        return value

    def text(self, name: str) -> str:
        value = self.values.get(name)
        if not isinstance(value, str):
            self._reject(name, "a string")
        return value

    def integers(self, name: str) -> list[int]:
        """An absent list is empty."""
        value = self.values.get(name, [])
        if not isinstance(value, list) or any(type(one) is not int for one in value):
            self._reject(name, "a list of integers")
        return value

    def section(self, name: str) -> "Options":
        """An absent object is empty."""
        value = self.values.get(name, {})
        if not isinstance(value, dict):
            self._reject(name, "an object")
        return Options(value, self.source)

    def only(self, name: str, *implemented: Any) -> Any:
        """Returns the option's value, which must be one of these. The first is the default."""
        value = self.values.get(name, implemented[0])
        if value not in implemented:
            self.refuse(f"{name} is {value!r}, and only {' or '.join(map(repr, implemented))} is implemented")
        return value

    def refuse(self, what: str) -> NoReturn:
        raise SetupError(f"unsupported option in {self.source}: {what}", reason="UNSUPPORTED_OPTION")

    def _reject(self, name: str, wanted: str) -> NoReturn:
        raise SetupError(f"{name} in {self.source} must be {wanted}, got {self.values.get(name)!r}")
