"""Gets the results of `transformers_calls` without loading torch, and keeps them on disk.

`AutoConfig` and `AutoTokenizer` import torch, and cost seconds that every process of a cluster would pay.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from threading import Lock
from typing import Any

from foredraft.errors import SetupError
from foredraft_common import transformers_calls

CACHE_VARIABLE = "FOREDRAFT_CACHE_DIR"
_DEADLINE_S = 120
_REMEMBERED = 16

_results: OrderedDict[str, dict[str, Any]] = OrderedDict()
_lock = Lock()


class RefusedError(Exception):
    """What transformers raised."""


@dataclass(frozen=True)
class Call:
    """`content` is all that the result depends on, as JSON values."""

    name: str
    argument: dict[str, Any]
    content: Any

    @property
    def key(self) -> str:
        described = json.dumps([_versions(), self.name, self.content], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()


def result_of(call: Call, *likely_next: Call) -> dict[str, Any]:
    """The result is shared, so do not change it. If a process has to start, it makes the other calls too."""
    with _lock:
        if (result := _recall(call.key)) is not None:
            return result
        if "torch" in sys.modules and "transformers.configuration_utils" in sys.modules:
            calls, answer = [call], transformers_calls.answer
        else:
            calls, answer = [call, *(one for one in likely_next if _recall(one.key) is None)], _in_new_process
        answers = json.loads(answer(json.dumps([[one.name, one.argument] for one in calls])))
        for one, reply in zip(calls, answers, strict=True):
            if "result" in reply:
                _remember(one.key, reply["result"])
                _store(one.key, reply["result"])
        if "error" in answers[0]:
            raise RefusedError(answers[0]["error"])
        return _results[call.key]


def _in_new_process(calls: str) -> str:
    # Without -P, this package's modules would hide libraries of the same name.
    command = [sys.executable, "-P", transformers_calls.__file__]
    try:
        done = subprocess.run(command, input=calls.encode(), capture_output=True, timeout=_DEADLINE_S)
    except subprocess.TimeoutExpired:
        raise SetupError(f"transformers did not read the model's files within {_DEADLINE_S} s") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SetupError(f"the process that reads the model's files ended with {done.returncode}: {cause}")
    return done.stdout.decode()


@cache
def _versions() -> list[str]:
    program = hashlib.sha256(Path(transformers_calls.__file__).read_bytes()).hexdigest()
    return [program, version("transformers"), version("tokenizers")]


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get(CACHE_VARIABLE) or Path(caches, "foredraft"))


def _path(key: str) -> Path:
    return cache_folder() / "model-files" / f"{key}.json"


def _remember(key: str, result: dict[str, Any]) -> None:
    _results[key] = result
    if len(_results) > _REMEMBERED:
        _results.popitem(last=False)


def _recall(key: str) -> dict[str, Any] | None:
    if key not in _results:
        # A user without a home gives a RuntimeError.
        with suppress(OSError, ValueError, RuntimeError):
            _remember(key, json.loads(_path(key).read_bytes()))
    return _results.get(key)


def _store(key: str, result: dict[str, Any]) -> None:
    """Where nothing can be written, each process asks for itself."""
    with suppress(OSError, RuntimeError):
        path = _path(key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (whole := Path(scratch, path.name)).write_text(json.dumps(result))
            whole.replace(path)
