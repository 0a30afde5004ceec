"""Single flags that several commands share. Those of `serve` and the roles are in `flag_groups`."""

import enum
import re
from typing import Annotated

import typer

HOST = "127.0.0.1"
PORT = 50051
HTTP_PORT = 8000
ADDRESS = f"{HOST}:{PORT}"
STEP_TOKENS = 256
REDIS_VARIABLE = "FOREDRAFT_REDIS_URL"
NO_REDIS = "off"


class Speculation(enum.StrEnum):
    auto = "auto"
    off = "off"
    lookup = "lookup"


class Weights(enum.StrEnum):
    int8 = "int8"
    bfloat16 = "bfloat16"


class LogStyle(enum.StrEnum):
    auto = "auto"
    text = "text"
    json = "json"


class GenerationConfigSource(enum.StrEnum):
    auto = "auto"
    none = "none"


class BackendName(enum.StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    reference = "reference"


def check_address(address: str) -> str:
    found = re.fullmatch(r"[^/\s]+:([0-9]{1,5})", address)
    if not found or not 0 < int(found[1]) < 65536:
        raise typer.BadParameter(f"{address!r} is not HOST:PORT")
    return address


def check_device(device: str | None) -> str | None:
    if device is not None and not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", device):
        raise typer.BadParameter(f"{device!r} is not auto, cpu, cuda or cuda:N")
    return device


def check_optional_address(address: str | None) -> str | None:
    return None if address is None else check_address(address)


def draft_backend(backend: BackendName | None, draft_device: str | None) -> BackendName | None:
    """A draft model on a device of its own takes that device's back end."""
    return None if draft_device and backend != BackendName.reference else backend


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The gRPC port. 0 takes a free one.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback without credentials.")]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="Compute threads, shared by a verifier's ranks. Default: all cores."),
]
Backend = Annotated[
    BackendName | None,
    typer.Option(help="`reference` is plain torch: slow, and not exact. Default: the device's own."),
]
Device = Annotated[
    str,
    typer.Option(metavar="auto|cpu|cuda[:N]", callback=check_device, help="`auto` takes a GPU if it can."),
]
Revision = Annotated[str | None, typer.Option(help="MODEL's branch, tag or commit on Hugging Face.")]
DraftRevision = Annotated[str | None, typer.Option(help="The draft model's branch, tag or commit.")]
Redis = Annotated[
    str | None,
    typer.Option(
        metavar="URL|off", envvar=REDIS_VARIABLE, help="The Redis that holds the shared prefix cache."
    ),
]
Namespace = Annotated[str, typer.Option(metavar="NAME", help="The Kubernetes namespace.")]
LogFormat = Annotated[LogStyle, typer.Option(help="`auto` is text on a terminal, and JSON lines elsewhere.")]
Supervised = Annotated[bool, typer.Option("--supervised", hidden=True)]

Address = Annotated[str, typer.Option(metavar="HOST:PORT", callback=check_address, help="The router.")]
ServedModel = Annotated[
    str | None, typer.Option(metavar="NAME", help="A LoRA adapter's name. Default: the served model.")
]
MaxTokens = Annotated[
    int | None, typer.Option(help="The longest answer. Default: until the context is full.")
]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: the server's.")]
Seed = Annotated[int | None, typer.Option(help="Fixes the randomness. Default: a fresh seed.")]
SpeculationMode = Annotated[Speculation, typer.Option(help="Where drafts come from.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
