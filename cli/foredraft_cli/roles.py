"""The commands that run one role each. They import their services late, so that other commands start fast."""

import asyncio
import logging
import os
import sys
import threading
from contextlib import AbstractAsyncContextManager
from typing import Annotated

import typer

from foredraft import rpc
from foredraft.errors import SetupError
from foredraft.model_files import locate
from foredraft_cli import flags
from foredraft_cli.flags import Weights


def _begin(role: str, supervised: bool, *endpoints: rpc.Endpoint) -> None:
    logging.basicConfig(format=f"[{role}] %(message)s", level=logging.WARNING)
    level = logging.DEBUG if os.environ.get("FOREDRAFT_DEBUG") else logging.INFO
    for package in ("cli", "router", "verifier", "drafter"):
        logging.getLogger(f"foredraft_{package}").setLevel(level)
    if supervised:
        threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    for endpoint in endpoints:
        endpoint.check()


def _exit_with_supervisor() -> None:
    # The supervisor holds the other end of standard input, which closes however it dies.
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


def _run(service: AbstractAsyncContextManager[str | tuple[str, ...]]) -> None:
    async def until_terminated() -> None:
        async with service as addresses:
            print("listening on", *([addresses] if isinstance(addresses, str) else addresses), flush=True)
            await rpc.termination()

    asyncio.run(until_terminated())


def _check_addresses(addresses: list[str] | None) -> list[str]:
    return [flags.check_address(address) for address in addresses or ()]


def router(
    model: flags.Model,
    verifier: Annotated[
        list[str],
        typer.Option(metavar="HOST:PORT", callback=_check_addresses, help="Once for each verifier."),
    ],
    drafter: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", callback=_check_addresses, help="Once for each drafter."),
    ] = None,
    revision: flags.Revision = None,
    served_name: flags.ServedName = None,
    host: flags.Host = flags.HOST,
    port: flags.Port = flags.PORT,
    http_port: flags.HttpPort = flags.HTTP_PORT,
    insecure: flags.Insecure = False,
    request_timeout: flags.RequestTimeout = flags.REQUEST_TIMEOUT,
    supervised: flags.Supervised = False,
) -> None:
    """Run a router alone. It needs the model's tokenizer, not its weights."""
    grpc_endpoint, http_endpoint = rpc.Endpoint(host, port, insecure), rpc.Endpoint(host, http_port, insecure)
    _begin("router", supervised, grpc_endpoint, http_endpoint)
    from foredraft_router.server import serve_router

    _run(
        serve_router(
            locate(model, weights=False, revision=revision),
            served_name or model,
            verifiers=verifier,
            drafters=drafter or [],
            grpc_endpoint=grpc_endpoint,
            http_endpoint=http_endpoint,
            request_seconds=request_timeout,
        )
    )


def drafter(
    model: flags.Model,
    revision: flags.Revision = None,
    served_name: Annotated[str | None, typer.Option(hidden=True)] = None,
    host: flags.Host = flags.HOST,
    port: flags.Port = 50071,
    insecure: flags.Insecure = False,
    draft_weights: flags.DraftWeights = Weights.int8,
    overlap: Annotated[
        bool, typer.Option(help="Draft ahead while a verifier that has other cores is computing.")
    ] = True,
    threads: flags.Threads = None,
    kv_cache_tokens: flags.KvCacheTokens = None,
    device: flags.Device = "auto",
    no_exact: flags.NoExact = False,
    backend: flags.Backend = None,
    kernels: flags.Kernels = None,
    supervised: flags.Supervised = False,
) -> None:
    """Run a drafter alone. MODEL is the draft model."""
    endpoint = rpc.Endpoint(host, port, insecure)
    _begin("drafter", supervised, endpoint)
    from foredraft_cli.loading import Compute
    from foredraft_cli.wiring import load_draft_model
    from foredraft_drafter.server import serve_drafter

    compute = Compute(backend, kernels, threads, kv_cache_tokens, draft_weights, device, exact=not no_exact)
    proposer = load_draft_model(str(locate(model, weights=True, revision=revision)), compute)
    _run(serve_drafter(proposer, served_name or model, endpoint, overlap=overlap))


def verifier(
    model: flags.Model,
    draft: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A draft model to run inside this process.")
    ] = None,
    revision: flags.Revision = None,
    draft_revision: flags.DraftRevision = None,
    tp: flags.TensorParallel = 1,
    ray: flags.Ray = None,
    draft_device: flags.DraftDevice = None,
    served_name: Annotated[str | None, typer.Option(hidden=True)] = None,
    host: flags.Host = flags.HOST,
    port: flags.Port = 50061,
    insecure: flags.Insecure = False,
    step_tokens: flags.StepTokens = flags.STEP_TOKENS,
    draft_tokens: flags.DraftTokens = None,
    draft_weights: flags.DraftWeights = Weights.int8,
    threads: flags.Threads = None,
    kv_cache_tokens: flags.KvCacheTokens = None,
    device: flags.Device = "auto",
    no_exact: flags.NoExact = False,
    backend: flags.Backend = None,
    kernels: flags.Kernels = None,
    supervised: flags.Supervised = False,
) -> None:
    """Run a verifier alone."""
    if not draft and (draft_revision or draft_device):
        raise SetupError("--draft-revision and --draft-device need --draft")
    endpoint = rpc.Endpoint(host, port, insecure)
    _begin("verifier", supervised, endpoint)
    from foredraft_cli.loading import Compute
    from foredraft_cli.wiring import run_verifier

    compute = Compute(
        backend,
        kernels,
        threads,
        kv_cache_tokens,
        device=device,
        draft_device=draft_device,
        exact=not no_exact,
        tp=tp,
        ray=ray,
    )
    _run(
        run_verifier(
            str(locate(model, weights=True, revision=revision)),
            served_name or model,
            endpoint,
            compute,
            step_tokens=step_tokens,
            draft_tokens=draft_tokens,
            colocated_draft=draft and str(locate(draft, weights=True, revision=draft_revision)),
            draft_weights=draft_weights,
        )
    )
