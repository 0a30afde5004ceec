"""Runs one part's checks, and writes a line of JSON for each. A part is a module with a `checks` function."""

import importlib
import json
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from foredraft.errors import SetupError


class Finding(NamedTuple):
    """What a check that passed has found. One that fails raises."""

    detail: str
    figures: Mapping[str, Any] | None = None


Checks = dict[str, Callable[[], Finding]]


def _run(name: str, check: Callable[[], Finding]) -> dict[str, Any]:
    started = time.monotonic()
    try:
        outcome = {"ok": True, **check()._asdict()}
    except SetupError as error:
        outcome = {"ok": False, "detail": str(error)}
    except Exception as error:  # The other checks are still worth having.
        outcome = {"ok": False, "detail": str(error) or repr(error), "output": traceback.format_exc()}
    return {"name": name, **outcome, "seconds": round(time.monotonic() - started, 1)}


def _mend_old_interpreter() -> None:
    """Triton 3.6 takes a loop's bound from an array of one number, which numpy 2.4 no longer allows."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def main(part: str, findings: Path) -> None:
    logging.basicConfig(level=logging.INFO)
    torch.set_num_threads(1)
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted and version("triton").startswith("3.6."):
        _mend_old_interpreter()
    device = torch.device("cpu") if interpreted else torch.device("cuda", 0)
    checks: Checks = importlib.import_module(f"{__package__}.{part}").checks(device)
    with findings.open("w") as file:
        for name, check in checks.items():
            print(json.dumps(_run(name, check)), file=file, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
