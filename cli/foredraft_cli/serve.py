"""`foredraft serve`: a whole cluster on one machine."""

import asyncio
import enum
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from foredraft import rpc
from foredraft.errors import ForedraftError, SetupError
from foredraft.model_files import check_same_tokenizer, locate
from foredraft_cli import flags
from foredraft_cli.flags import Weights
from foredraft_cli.greeting import show_sample, show_usage
from foredraft_cli.machine import count_cores
from foredraft_cli.supervisor import Child, say
from foredraft_engine.config import ModelConfig


class Placement(enum.StrEnum):
    remote = "remote"
    colocated = "colocated"


def _fetch(
    model: str, revision: str | None, draft: str | None, draft_revision: str | None, tp: int
) -> tuple[str, str | None]:
    """Checks the models by their small files first, so that nobody downloads weights in vain."""
    folder = locate(model, weights=False, revision=revision)
    ModelConfig.read(folder).check_ranks(tp)
    if draft:
        draft_folder = locate(draft, weights=False, revision=draft_revision)
        ModelConfig.read(draft_folder)
        check_same_tokenizer(folder, draft_folder)
        draft = str(locate(draft, weights=True, revision=draft_revision))
    return str(locate(model, weights=True, revision=revision)), draft


async def _run_cluster(
    workers: Sequence[Child], folder: str, router_flags: Mapping[str, object], demo: bool
) -> None:
    children = list(workers)
    tasks: list[asyncio.Task[None]] = []
    try:
        # Drafters first: each process times its own steps as it starts, and needs the cores for that.
        for role in ("drafter", "verifier"):
            tasks = [asyncio.create_task(child.start()) for child in workers if child.role == role]
            await asyncio.gather(*tasks)
        peers = {
            role: [one.addresses[0] for one in workers if one.role == role]
            for role in ("verifier", "drafter")
        }
        router = Child("router", folder, {**router_flags, **peers})
        children.append(router)
        await router.start()
        tasks = [asyncio.create_task(child.keep_running()) for child in children]
        if demo:
            try:
                await show_sample(router.addresses[0])
            except ForedraftError as error:
                say(f"the sample failed: {error}")
        show_usage(str(router_flags["served-name"]), *router.addresses)
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*(child.stop() for child in children))


async def _until_terminated(
    workers: Sequence[Child], folder: str, router_flags: Mapping[str, object], demo: bool
) -> None:
    signalled = asyncio.create_task(rpc.termination())
    cluster = asyncio.create_task(_run_cluster(workers, folder, router_flags, demo))
    await asyncio.wait([cluster, signalled], return_when=asyncio.FIRST_COMPLETED)
    cluster.cancel()
    await asyncio.wait([cluster])
    if not cluster.cancelled():
        cluster.result()


def serve(
    model: flags.Model,
    draft: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The draft model. Without one, only lookup drafts.")
    ] = None,
    placement: Annotated[
        Placement, typer.Option(help="Run the draft model in its own processes, or inside each verifier.")
    ] = Placement.remote,
    verifiers: Annotated[int, typer.Option(min=1, max=256, help="Verifier processes.")] = 1,
    drafters: Annotated[
        int | None, typer.Option(min=0, max=256, help="Drafter processes. Default: 1 with a remote --draft.")
    ] = None,
    tp: flags.TensorParallel = 1,
    ray: flags.Ray = None,
    revision: flags.Revision = None,
    draft_revision: flags.DraftRevision = None,
    redis: Annotated[str | None, typer.Option(metavar="URL", help="Not implemented.")] = None,
    served_name: flags.ServedName = None,
    host: flags.Host = flags.HOST,
    port: flags.Port = flags.PORT,
    http_port: flags.HttpPort = flags.HTTP_PORT,
    insecure: flags.Insecure = False,
    request_timeout: flags.RequestTimeout = flags.REQUEST_TIMEOUT,
    step_tokens: flags.StepTokens = flags.STEP_TOKENS,
    draft_tokens: flags.DraftTokens = None,
    draft_weights: flags.DraftWeights = Weights.int8,
    threads: flags.Threads = None,
    kv_cache_tokens: flags.KvCacheTokens = None,
    device: flags.Device = "auto",
    draft_device: flags.DraftDevice = None,
    no_exact: flags.NoExact = False,
    backend: flags.Backend = None,
    kernels: flags.Kernels = None,
    demo: Annotated[
        bool, typer.Option("--demo", help="Once ready, show a sample answer's speed-up.")
    ] = False,
) -> None:
    """Run a whole cluster on this machine. Ctrl-C ends all of it."""
    if not draft and (draft_revision or draft_device):
        raise SetupError("--draft-revision and --draft-device need --draft")
    if redis:
        raise SetupError("--redis is not implemented: each process has a prefix cache of its own")
    remote = draft is not None and placement == Placement.remote
    if drafters and not remote:
        raise SetupError("--drafters needs --draft, with --placement remote")
    if placement == Placement.colocated and not draft:
        raise SetupError("--placement colocated needs --draft")
    with rpc.Endpoint(host, port, insecure).bind():
        rpc.Endpoint(host, http_port, insecure).check()
    folder, draft_folder = _fetch(model, revision, draft, draft_revision, tp)

    shared = {
        "port": 0,
        "threads": threads or max(1, count_cores() // verifiers),
        "kv-cache-tokens": kv_cache_tokens,
        "draft-weights": draft_weights,
        "device": device,
        "no-exact": no_exact,
        "backend": backend,
        "kernels": kernels,
    }
    verifier_flags = shared | {
        "served-name": served_name or model,
        "step-tokens": step_tokens,
        "draft-tokens": draft_tokens,
        "draft": None if remote else draft_folder,
        "draft-device": None if remote else draft_device,
        "tp": tp,
        "ray": ray,
    }
    workers = [Child("verifier", folder, verifier_flags) for _ in range(verifiers)]
    if remote and draft_folder:
        count = 1 if drafters is None else drafters
        drafter_flags = shared | {
            "served-name": draft,
            "device": draft_device or device,
            "backend": flags.draft_backend(backend, draft_device),
        }
        workers += [Child("drafter", draft_folder, drafter_flags) for _ in range(count)]
    router_flags = {
        "served-name": served_name or model,
        "host": host,
        "port": port,
        "http-port": http_port,
        "insecure": insecure,
        "request-timeout": request_timeout,
    }
    asyncio.run(_until_terminated(workers, folder, router_flags, demo))
