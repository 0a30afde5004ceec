"""`foredraft serve`: a whole cluster on one machine."""

import asyncio
import enum
import os
import secrets
from typing import Annotated

import typer

from foredraft.credentials import POD_TOKEN_VARIABLE
from foredraft.errors import SetupError
from foredraft_cli import flags
from foredraft_cli.endpoints import router_endpoints
from foredraft_cli.fetching import Named, fetch_for_verifier
from foredraft_cli.flags import BackendName, LogStyle, Weights
from foredraft_cli.gpus import Demand, assign_gpus, visible_gpus
from foredraft_cli.launcher import Launcher
from foredraft_cli.redis_settings import redis_settings
from foredraft_cli.supervisor import RoleChild
from foredraft_engine.machine import count_cores


class Placement(enum.StrEnum):
    remote = "remote"
    colocated = "colocated"


def _local_device(device: str, backend: BackendName | None) -> str:
    return device if backend in (None, BackendName.cuda) else "cpu"


def serve(
    model: flags.Model,
    draft: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="A small model, DFlash or EAGLE-3. Without one, only lookup drafts."
        ),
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
    prefill_verifiers: Annotated[
        int, typer.Option(min=0, max=256, help="Further verifiers that only read long prompts.")
    ] = 0,
    redis: flags.Redis = None,
    secret_file: flags.SecretFile = None,
    deployment: flags.Deployment = None,
    drain_timeout: flags.DrainTimeout = flags.DRAIN_TIMEOUT,
    log_format: flags.LogFormat = LogStyle.auto,
    max_requests: flags.MaxRequests = flags.MAX_REQUESTS,
    failover_timeout: flags.FailoverTimeout = flags.FAILOVER_TIMEOUT,
    stall_timeout: flags.StallTimeout = flags.STALL_TIMEOUT,
    served_name: flags.ServedName = None,
    generation_config: flags.GenerationConfig = flags.GenerationConfigSource.auto,
    host: flags.Host = flags.HOST,
    port: flags.Port = flags.PORT,
    http_port: flags.HttpPort = flags.HTTP_PORT,
    insecure: flags.Insecure = False,
    api_keys: flags.ApiKeys = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    request_timeout: flags.RequestTimeout = flags.REQUEST_TIMEOUT,
    step_tokens: flags.StepTokens = None,
    draft_tokens: flags.DraftTokens = None,
    no_lookup: flags.NoLookup = False,
    weights: flags.ServedWeights = Weights.bfloat16,
    kv_cache_dtype: flags.KvCacheDtype = Weights.bfloat16,
    kv_budget: flags.KvBudget = None,
    kv_statistics: flags.KvStatistics = None,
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
    redis_settings(redis, secret_file, deployment)
    budget = flags.read_budget(kv_budget, kv_statistics)
    remote = draft is not None and placement == Placement.remote
    if drafters and not remote:
        raise SetupError("--drafters needs --draft, with --placement remote")
    if placement == Placement.colocated and not draft:
        raise SetupError("--placement colocated needs --draft")
    if demo and (api_keys or tls_cert):
        raise SetupError("--demo has no key or certificate to call with: leave it out")
    endpoints = router_endpoints(host, (port, http_port), insecure, api_keys, tls_cert, tls_key)
    with endpoints[0].bind():
        endpoints[1].check()
    if api_keys:
        from foredraft_router.admission.tenants import Tenants

        # Read now, so that nobody waits for the models only to learn of a slip in it.
        Tenants(api_keys)
        os.environ.setdefault(POD_TOKEN_VARIABLE, secrets.token_hex(32))
    draft_backend = flags.draft_backend(backend, draft_device)
    demand = Demand(
        verifiers=verifiers + prefill_verifiers,
        tp=tp,
        # An existing Ray cluster hands out its own GPUs.
        device="cpu" if ray else _local_device(device, backend),
        drafters=(1 if drafters is None else drafters) if remote else 0,
        draft_device=_local_device(draft_device or device, draft_backend) if draft else "cpu",
        colocated=not remote,
        sized_caches=kv_cache_tokens is not None,
    )
    uses_gpus = {demand.device, demand.draft_device} != {"cpu"}
    verifier_seats, drafter_seats = assign_gpus(visible_gpus() if uses_gpus else [], demand)
    files = fetch_for_verifier(
        Named(model, revision), Named(draft, draft_revision) if draft else None, tp, budget, runs_draft=True
    )
    folder, draft_folder = str(files.target), str(files.draft) if files.draft else None

    names = served_name or [model]
    every_role = {
        "secret-file": secret_file if redis else None,
        "deployment": deployment,
        "drain-timeout": drain_timeout,
        "log-format": log_format,
    }
    shared = every_role | {
        "port": 0,
        "stall-timeout": stall_timeout,
        "threads": threads or max(1, count_cores() // (verifiers + prefill_verifiers)),
        "kv-cache-tokens": kv_cache_tokens,
        "draft-weights": draft_weights,
        "device": device,
        "no-exact": no_exact,
        "backend": backend,
        "kernels": kernels,
    }
    verifier_flags = shared | {
        "served-name": names[0],
        "step-tokens": step_tokens,
        "draft-tokens": draft_tokens,
        "no-lookup": no_lookup,
        "features-for": draft_folder if files.hidden_states else None,
        "weights": weights,
        "kv-cache-dtype": kv_cache_dtype,
        "kv-budget": kv_budget,
        "kv-statistics": kv_statistics,
        "draft": None if remote else draft_folder,
        "draft-device": None if remote else draft_device,
        "max-requests": max_requests,
        "tp": tp,
        "ray": ray,
        "insecure": insecure and ray is not None,
    }
    workers = []
    for seat in verifier_seats[:verifiers]:
        renumbered = {"draft-device": seat.draft_device} if seat.draft_device else {}
        workers.append(RoleChild("verifier", folder, verifier_flags | renumbered, seat.environment))
    prefill_flags = verifier_flags | {"prefill-only": True, "draft": None, "draft-device": None}
    workers += [
        RoleChild("verifier", folder, prefill_flags, seat.environment) for seat in verifier_seats[verifiers:]
    ]
    if remote and draft_folder:
        drafter_flags = shared | {
            "served-name": draft,
            "target": folder,
            "device": draft_device or device,
            "backend": draft_backend,
        }
        workers += [
            RoleChild("drafter", draft_folder, drafter_flags, seat.environment) for seat in drafter_seats
        ]
    router_flags = every_role | {
        "served-name": names,
        "generation-config": generation_config,
        "host": host,
        "port": port,
        "http-port": http_port,
        "insecure": insecure,
        "api-keys": api_keys,
        "tls-cert": tls_cert,
        "tls-key": tls_key,
        "request-timeout": request_timeout,
        "failover-timeout": failover_timeout,
    }
    asyncio.run(Launcher(workers, RoleChild("router", folder, router_flags), redis).run(demo, drain_timeout))
