"""Flags that several commands share."""

import enum
import re
from pathlib import Path
from typing import Annotated

import typer

from foredraft.errors import SetupError
from foredraft_engine import kv_budget

HOST = "127.0.0.1"
PORT = 50051
HTTP_PORT = 8000
ADDRESS = f"{HOST}:{PORT}"
STEP_TOKENS = 256
REQUEST_TIMEOUT = 3600
DRAIN_TIMEOUT = 600
FAILOVER_TIMEOUT = 15
STALL_TIMEOUT = 300
MAX_REQUESTS = 512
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


def _check_optional_address(address: str | None) -> str | None:
    return None if address is None else check_address(address)


def read_budget(tokens: int | None, statistics: Path | None) -> kv_budget.KvBudget | None:
    if statistics and not tokens:
        raise SetupError("--kv-statistics needs --kv-budget")
    return kv_budget.KvBudget(tokens, str(statistics) if statistics else None) if tokens else None


def draft_backend(backend: BackendName | None, draft_device: str | None) -> BackendName | None:
    """A draft model on a device of its own takes that device's back end."""
    return None if draft_device and backend != BackendName.reference else backend


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")]
ServedName = Annotated[
    list[str] | None, typer.Option(help="The model's name in the APIs. Repeat it for more. Default: MODEL.")
]
GenerationConfig = Annotated[
    GenerationConfigSource,
    typer.Option(help="`auto` takes sampling defaults from generation_config.json, and `none` neutral ones."),
]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The gRPC port. 0 takes a free one.")]
HttpPort = Annotated[int, typer.Option(min=0, max=65535, help="The HTTP port. 0 takes a free one.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback without credentials.")]
RequestTimeout = Annotated[
    int, typer.Option(min=1, max=10**9, metavar="SECONDS", help="The longest that a request may take.")
]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="Compute threads, shared by a verifier's ranks. Default: all cores."),
]
KvCacheTokens = Annotated[
    int | None,
    typer.Option(min=16, help="The KV cache's size. Default: what fits in 4 GiB or a quarter of the memory."),
]
StepTokens = Annotated[
    int | None,
    typer.Option(min=1, max=8192, help="The most tokens in one verifier step. Default: 256; 2048 on a GPU."),
]
DraftTokens = Annotated[
    int | None,
    typer.Option(min=0, max=64, help="Always verify this many draft tokens. Default: chosen at every step."),
]
NoLookup = Annotated[
    bool, typer.Option("--no-lookup", help="Draft nothing by lookup, so as to measure a drafter alone.")
]
DraftWeights = Annotated[Weights, typer.Option(help="How the draft model's weights are held.")]
ServedWeights = Annotated[
    Weights,
    typer.Option(help="`int8` quantises the served model's weights at load time. It changes the text."),
]
KvCacheDtype = Annotated[
    Weights, typer.Option(help="How a verifier holds keys and values. `int8` changes the text.")
]
KvBudget = Annotated[
    int | None,
    typer.Option(min=1, help="The tokens of a request whose keys and values are kept. It changes the text."),
]
KvStatistics = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        resolve_path=True,
        help="From `foredraft calibrate`, to choose those tokens. Default: the first and the latest.",
    ),
]
Backend = Annotated[
    BackendName | None,
    typer.Option(help="`reference` is plain torch: slow, and not exact. Default: the device's own."),
]
Device = Annotated[
    str,
    typer.Option(metavar="auto|cpu|cuda[:N]", callback=check_device, help="`auto` takes a GPU if it can."),
]
DraftDevice = Annotated[
    str | None,
    typer.Option(
        metavar="auto|cpu|cuda[:N]", callback=check_device, help="The draft model's. Default: --device."
    ),
]
NoExact = Annotated[
    bool,
    typer.Option("--no-exact", help="On a GPU, multiply with cuBLAS. Load may then change the text."),
]
TensorParallel = Annotated[int, typer.Option(min=1, max=256, help="Tensor-parallel ranks of a verifier.")]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        callback=_check_optional_address,
        help="The head of a Ray cluster to run the ranks on. Default: a private Ray on this machine.",
    ),
]
Revision = Annotated[str | None, typer.Option(help="MODEL's branch, tag or commit on Hugging Face.")]
DraftRevision = Annotated[str | None, typer.Option(help="The draft model's branch, tag or commit.")]
Kernels = Annotated[
    str | None,
    typer.Option(help="amx, avx512bf16, avx512vnni, avx512, avx2 or portable. Default: the first that runs."),
]

Redis = Annotated[
    str | None,
    typer.Option(
        metavar="URL|off", envvar=REDIS_VARIABLE, help="The Redis that holds the shared prefix cache."
    ),
]
SecretFile = Annotated[
    Path | None,
    typer.Option(help="Holds the cluster secret. Default: FOREDRAFT_CLUSTER_SECRET, or this user's own."),
]
Deployment = Annotated[
    str | None, typer.Option(metavar="NAME", help="Processes with the same name find each other in Redis.")
]
Namespace = Annotated[str, typer.Option(metavar="NAME", help="The Kubernetes namespace.")]
Advertise = Annotated[
    str | None, typer.Option(metavar="HOST", help="Where peers reach this process. Default: --host.")
]
MetricsPort = Annotated[
    int, typer.Option(min=0, max=65535, help="The port for /metrics. 0 takes a free one.")
]
MaxRequests = Annotated[
    int, typer.Option(min=1, help="The most choices that a verifier holds, queued or not.")
]
DrainTimeout = Annotated[
    int,
    typer.Option(min=0, max=10**9, metavar="SECONDS", help="The longest wait for work to end after SIGTERM."),
]
FailoverTimeout = Annotated[
    int, typer.Option(min=0, max=10**9, metavar="SECONDS", help="How long a stream waits without a verifier.")
]
StallTimeout = Annotated[
    int, typer.Option(min=1, max=10**9, metavar="SECONDS", help="A process ends if one step takes longer.")
]
ApiKeys = Annotated[Path | None, typer.Option(help="A TOML file of tenants and their API keys.")]
TlsCert = Annotated[Path | None, typer.Option(help="The certificate chain for both public ports, as PEM.")]
TlsKey = Annotated[Path | None, typer.Option(help="Its private key, as PEM.")]
LogFormat = Annotated[LogStyle, typer.Option(help="`auto` is text on a terminal, and JSON lines elsewhere.")]
Supervised = Annotated[bool, typer.Option("--supervised", hidden=True)]

Address = Annotated[str, typer.Option(metavar="HOST:PORT", callback=check_address, help="The router.")]
MaxTokens = Annotated[
    int | None, typer.Option(help="The longest answer. Default: until the context is full.")
]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: the server's.")]
Seed = Annotated[int | None, typer.Option(help="Fixes the randomness. Default: a fresh seed.")]
SpeculationMode = Annotated[Speculation, typer.Option(help="Where drafts come from.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
