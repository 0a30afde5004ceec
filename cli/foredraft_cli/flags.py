"""Flags that several commands share."""

import enum
import re
from typing import Annotated

import typer

HOST = "127.0.0.1"
PORT = 50051
HTTP_PORT = 8000
ADDRESS = f"{HOST}:{PORT}"
STEP_TOKENS = 256
REQUEST_TIMEOUT = 3600


class Speculation(enum.StrEnum):
    auto = "auto"
    off = "off"
    lookup = "lookup"


class Weights(enum.StrEnum):
    int8 = "int8"
    bfloat16 = "bfloat16"


class BackendName(enum.StrEnum):
    cpu = "cpu"
    reference = "reference"


def check_address(address: str) -> str:
    found = re.fullmatch(r"[^/\s]+:([0-9]{1,5})", address)
    if not found or not 0 < int(found[1]) < 65536:
        raise typer.BadParameter(f"{address!r} is not HOST:PORT")
    return address


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")]
ServedName = Annotated[str | None, typer.Option(help="The model's name in the APIs. Default: MODEL.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The gRPC port. 0 takes a free one.")]
HttpPort = Annotated[int, typer.Option(min=0, max=65535, help="The HTTP port. 0 takes a free one.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback without credentials.")]
RequestTimeout = Annotated[
    int, typer.Option(min=1, max=10**9, metavar="SECONDS", help="The longest that a request may take.")
]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="Compute threads of a process. Default: one for each core."),
]
KvCacheTokens = Annotated[
    int | None,
    typer.Option(min=16, help="The KV cache's size. Default: what fits in 4 GiB or a quarter of the memory."),
]
StepTokens = Annotated[int, typer.Option(min=1, max=8192, help="The most tokens in one verifier step.")]
DraftTokens = Annotated[
    int | None,
    typer.Option(min=0, max=64, help="Always verify this many draft tokens. Default: chosen at every step."),
]
DraftWeights = Annotated[Weights, typer.Option(help="How the draft model's weights are held.")]
Backend = Annotated[BackendName, typer.Option(help="`reference` is plain torch: slow, and not exact.")]
Kernels = Annotated[
    str | None,
    typer.Option(help="avx512bf16, avx512vnni, avx512, avx2 or portable. Default: the first that runs."),
]
Supervised = Annotated[bool, typer.Option("--supervised", hidden=True)]

Address = Annotated[str, typer.Option(metavar="HOST:PORT", callback=check_address, help="The router.")]
MaxTokens = Annotated[
    int | None, typer.Option(help="The longest answer. Default: until the context is full.")
]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: 1.")]
Seed = Annotated[int | None, typer.Option(help="Fixes the randomness. Default: a fresh seed.")]
SpeculationMode = Annotated[Speculation, typer.Option(help="Where drafts come from.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
