"""The flags of `serve` and the roles, in groups. Each field is a flag, with its type, help and default.

A command takes a group as one parameter. `serve` passes whole groups on to the processes that it starts, so a
new field needs no other change to reach its role. A boolean must default to False, which is not passed on.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from foredraft.errors import SetupError
from foredraft_cli import flags
from foredraft_cli.endpoints import pod_endpoints, router_endpoints
from foredraft_cli.flags import GenerationConfigSource, LogStyle, Weights
from foredraft_cli.router_settings import API_KEY_VARIABLE, flatten_lists, parse_length, read_api_keys
from foredraft_common import rpc
from foredraft_engine.config import ModelConfig
from foredraft_engine.kv_budget import KvBudget
from foredraft_router.entrypoints.http.cors import Cors


def _seconds(least: int, text: str) -> Any:
    return typer.Option(min=least, max=10**9, metavar="SECONDS", help=text)


def _list(metavar: str, text: str) -> Any:
    return typer.Option(
        metavar=metavar, callback=flatten_lists, help=f"{text} Repeat it, or give a JSON list."
    )


def _parse_share(text: str) -> float:
    """Typer's own range would let NaN through."""
    if not 0 <= (share := float(text)) <= 1:
        raise typer.BadParameter(f"{text!r} is not a share from 0 to 1, such as 0.25")
    return share


@dataclass(frozen=True)
class CommonFlags:
    """For every role."""

    redis: flags.Redis = None
    secret_file: Annotated[
        Path | None,
        typer.Option(help="Holds the cluster secret. Default: FOREDRAFT_CLUSTER_SECRET, or this user's own."),
    ] = None
    deployment: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Processes with the same name find each other in Redis."),
    ] = None
    drain_timeout: Annotated[int, _seconds(0, "The longest wait for work to end after SIGTERM.")] = 600
    log_format: flags.LogFormat = LogStyle.auto


@dataclass(frozen=True)
class RouterFlags:
    served_name: Annotated[
        list[str] | None,
        typer.Option(help="The model's name in the APIs. Repeat it for more. Default: MODEL."),
    ] = None
    generation_config: Annotated[
        GenerationConfigSource,
        typer.Option(
            help="`auto` takes sampling defaults from generation_config.json, and `none` neutral ones."
        ),
    ] = GenerationConfigSource.auto
    max_model_len: Annotated[
        int | None,
        typer.Option(
            metavar="TOKENS",
            parser=parse_length,
            help="The most tokens of a prompt with its answer, such as 8192 or 32K. Default: all that fit.",
        ),
    ] = None
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE|TEXT", help="A Jinja template to use instead of the model's.")
    ] = None
    lora: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=PATH", help="A LoRA adapter: a folder or a Hugging Face name. Repeat it for more."
        ),
    ] = None
    lora_dir: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, metavar="FOLDER", help="Where an admin may load more adapters from."
        ),
    ] = None
    host: flags.Host = flags.HOST
    port: flags.Port = flags.PORT
    http_port: Annotated[int, typer.Option(min=0, max=65535, help="The HTTP port. 0 takes a free one.")] = (
        flags.HTTP_PORT
    )
    insecure: flags.Insecure = False
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY", help=f"A key to require. Repeat it for more. Default: {API_KEY_VARIABLE}."
        ),
    ] = field(default=None, repr=False)
    api_keys: Annotated[Path | None, typer.Option(help="A TOML file of tenants and their API keys.")] = None
    tls_cert: Annotated[
        Path | None, typer.Option(help="The certificate chain for both public ports, as PEM.")
    ] = None
    tls_key: Annotated[Path | None, typer.Option(help="Its private key, as PEM.")] = None
    allowed_origins: Annotated[list[str] | None, _list("ORIGIN", "Turns on CORS for this origin.")] = None
    allowed_methods: Annotated[list[str] | None, _list("METHOD", "For CORS. Default: all.")] = None
    allowed_headers: Annotated[list[str] | None, _list("HEADER", "For CORS. Default: all.")] = None
    allow_credentials: Annotated[
        bool, typer.Option("--allow-credentials", help="Let those origins send cookies.")
    ] = False
    request_timeout: Annotated[int, _seconds(1, "The longest that a request may take.")] = 3600
    failover_timeout: Annotated[int, _seconds(0, "How long a stream waits without a verifier.")] = 15

    def endpoints(self) -> list[rpc.Endpoint]:
        ports = (self.port, self.http_port)
        return router_endpoints(
            self.host, ports, self.insecure, self.api_keys, self.tls_cert, self.tls_key, self.read_keys()
        )

    def read_keys(self) -> list[str]:
        return read_api_keys(self.api_key or (), self.api_keys)

    def cors(self) -> Cors | None:
        methods, headers = self.allowed_methods, self.allowed_headers
        if self.allowed_origins:
            return Cors(self.allowed_origins, methods or ["*"], headers or ["*"], self.allow_credentials)
        if methods or headers or self.allow_credentials:
            raise SetupError("CORS is off until --allowed-origins names the origins that may call")
        return None

    def check_length(self, folder: Path) -> None:
        if self.max_model_len and self.max_model_len > (most := ModelConfig.read(folder).context_length):
            raise SetupError(
                f"--max-model-len is {self.max_model_len}, but the model's context is {most} tokens"
            )


@dataclass(frozen=True)
class EngineFlags:
    """For the roles that run a model: verifiers and drafters."""

    draft_weights: Annotated[Weights, typer.Option(help="How the draft model's weights are held.")] = (
        Weights.int8
    )
    no_mtp: Annotated[bool, typer.Option("--no-mtp", help="Ignore the MTP head inside a checkpoint.")] = False
    threads: flags.Threads = None
    kv_cache_tokens: Annotated[
        int | None,
        typer.Option(
            min=16, help="The KV cache's size. Default: most of a GPU's free memory; on a CPU, at most 4 GiB."
        ),
    ] = None
    device: flags.Device = "auto"
    no_exact: Annotated[
        bool,
        typer.Option("--no-exact", help="On a GPU, multiply with cuBLAS. Load may then change the text."),
    ] = False
    backend: flags.Backend = None
    kernels: Annotated[
        str | None,
        typer.Option(
            help="amx, avx512bf16, avx512vnni, avx512, avx2 or portable. Default: the first that runs."
        ),
    ] = None
    stall_timeout: Annotated[int, _seconds(1, "A process ends if one step takes longer.")] = 300


@dataclass(frozen=True)
class VerifierFlags:
    tp: Annotated[int, typer.Option(min=1, max=256, help="Tensor-parallel ranks of a verifier.")] = 1
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            callback=flags.check_optional_address,
            help="The head of a Ray cluster to run the ranks on. Default: a private Ray on this machine.",
        ),
    ] = None
    draft_device: Annotated[
        str | None,
        typer.Option(
            metavar="auto|cpu|cuda[:N]",
            callback=flags.check_device,
            help="The draft model's. Default: --device.",
        ),
    ] = None
    max_requests: Annotated[
        int, typer.Option(min=1, help="The most sequences that a verifier holds, queued or not.")
    ] = 512
    max_num_seqs: Annotated[
        int | None,
        typer.Option(min=1, max=8192, help="The most sequences in a batch. Default: 64; 256 on a GPU."),
    ] = None
    step_tokens: Annotated[
        int | None,
        typer.Option(
            min=1, max=8192, help="The most tokens in one verifier step. Default: 256; 2048 on a GPU."
        ),
    ] = None
    draft_tokens: Annotated[
        int | None,
        typer.Option(
            min=0, max=64, help="Always verify this many draft tokens. Default: chosen at every step."
        ),
    ] = None
    no_lookup: Annotated[
        bool, typer.Option("--no-lookup", help="Draft nothing by lookup, so as to measure a drafter alone.")
    ] = False
    weights: Annotated[
        Weights,
        typer.Option(help="`int8` quantises the served model's weights at load time. It changes the text."),
    ] = Weights.bfloat16
    kv_cache_dtype: Annotated[
        Weights, typer.Option(help="How a verifier holds keys and values. `int8` changes the text.")
    ] = Weights.bfloat16
    expert_cache: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            parser=_parse_share,
            help="The share of experts to keep on the device, from 0 to 1. Default: all, or as many as fit.",
        ),
    ] = None
    kv_budget: Annotated[
        int | None,
        typer.Option(
            min=1, help="The tokens of a request whose keys and values are kept. It changes the text."
        ),
    ] = None
    kv_statistics: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            resolve_path=True,
            help="From `foredraft calibrate`, to choose those tokens. Default: the first and the latest.",
        ),
    ] = None
    max_loras: Annotated[
        int,
        typer.Option(
            min=0,
            max=1024,
            help="The most LoRA adapters in a batch. 0 turns LoRA off. --lora and --lora-dir make it 8.",
        ),
    ] = 0
    max_lora_rank: Annotated[
        int, typer.Option(min=1, max=1024, help="The largest rank of an adapter. Each slot is sized for it.")
    ] = 64

    def read_budget(self) -> KvBudget | None:
        tokens, statistics = self.kv_budget, self.kv_statistics
        if statistics and not tokens:
            raise SetupError("--kv-statistics needs --kv-budget")
        return KvBudget(tokens, str(statistics) if statistics else None) if tokens else None


@dataclass(frozen=True)
class PodFlags:
    """How peers reach a verifier or a drafter. `serve` chooses these itself."""

    served_name: Annotated[str | None, typer.Option(hidden=True)] = None
    host: flags.Host = flags.HOST
    insecure: flags.Insecure = False
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST", help="Where peers reach this process. Default: --host.")
    ] = None
    http_port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port for /metrics and probes. 0 takes a free one.")
    ] = 0

    def endpoints(self, grpc_port: int) -> list[rpc.Endpoint]:
        return pod_endpoints(self.host, (grpc_port, self.http_port), self.insecure)


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer a group's fields in place of the group, and gives the command the filled group."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Any, list[str]]] = {}
    for one in inspect.signature(command).parameters.values():
        if isinstance(one.annotation, type) and is_dataclass(one.annotation):
            members = inspect.signature(one.annotation).parameters
            groups[one.name] = one.annotation, list(members)
            parameters += [member.replace(kind=one.kind) for member in members.values()]
        else:
            parameters.append(one)

    @functools.wraps(command)
    def expanded(*arguments: object, **given: object) -> None:
        filled = {
            name: group(**{member: given.pop(member) for member in members if member in given})
            for name, (group, members) in groups.items()
        }
        command(*arguments, **filled, **given)

    vars(expanded)["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {one.name: one.annotation for one in parameters}
    return expanded


def by_flag_name(*groups: object) -> dict[str, object]:
    return {name.replace("_", "-"): value for group in groups for name, value in vars(group).items()}
