"""The file of results, which is also the record of what is done.

A result's `id` holds the format's version, the input's digest and the request's index. So there is no second
file that could be lost, or disagree with this one.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from foredraft.errors import SetupError
from foredraft_cli.batch.input_file import InputFile, Line

_VERSION = 1


class OutputFile:
    def __init__(self, file: BinaryIO, digest: str) -> None:
        # The indexes of the requests that have a result, and of those among them that failed.
        self.done: set[int] = set()
        self.failed: set[int] = set()
        self._file = file
        self._prefix = f"batch_req_v{_VERSION}_{digest[:24]}_"
        self._resume()

    def add(self, line: Line, response: dict[str, Any] | None, error: dict[str, str] | None) -> None:
        result = {"id": f"{self._prefix}{line.index}", "custom_id": line.custom_id}
        self._file.write(f"{json.dumps(result | {'response': response, 'error': error})}\n".encode())
        self._file.flush()
        self._count(line.index, error)

    def _count(self, index: int, error: object) -> None:
        self.done.add(index)
        if error:
            self.failed.add(index)

    def _resume(self) -> None:
        """Changes nothing before all of the file has proved to be this input's."""
        opening, row = f'{{"id": "{self._prefix}'.encode(), b"\n"
        self._file.seek(0)
        for number, row in enumerate(self._file, start=1):
            if not row.strip() or self._take(row):
                continue
            if row.endswith(b"\n") or not (row.startswith(opening) or opening.startswith(row)):
                raise SetupError(
                    f"line {number} of {self._file.name} is not a result of this input, so the file was left "
                    "as it is. Give another --out, or delete it"
                )
            # An earlier run ended in the middle of this write.
            self._file.truncate(self._file.tell() - len(row))
            return
        if not row.endswith(b"\n"):
            self._file.write(b"\n")

    def _take(self, row: bytes) -> bool:
        try:
            result = json.loads(row)
            if not result["id"].startswith(self._prefix):
                return False
            self._count(int(result["id"].removeprefix(self._prefix)), result["error"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return False
        return True


@contextmanager
def open_output(path: Path, requests: InputFile) -> Iterator[OutputFile]:
    if path.exists() and not path.is_file():
        raise SetupError(f"--out must be a regular file, from which a run can resume, and {path} is not")
    try:
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"another run is writing to {path}") from None
            yield OutputFile(file, requests.digest)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise SetupError(f"cannot write to {path}: {error.strerror}") from None
