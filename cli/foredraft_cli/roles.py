"""The commands that run one role each. They import their services late, so that other commands start fast."""

from contextlib import ExitStack
from typing import Annotated

import typer

from foredraft.errors import SetupError
from foredraft.model_files import locate
from foredraft.settings import PodSettings
from foredraft_cli import flags
from foredraft_cli.endpoints import pod_endpoints, router_endpoints
from foredraft_cli.fetching import Named, fetch_for_drafter, fetch_for_verifier
from foredraft_cli.flags import LogStyle, Weights
from foredraft_cli.redis_settings import redis_settings
from foredraft_cli.role_process import begin, importing, run


def _check_addresses(addresses: list[str] | None) -> list[str]:
    return [flags.check_address(address) for address in addresses or ()]


def router(
    model: flags.Model,
    verifier: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", callback=_check_addresses, help="Once for each verifier."),
    ] = None,
    drafter: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", callback=_check_addresses, help="Once for each drafter."),
    ] = None,
    revision: flags.Revision = None,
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
    failover_timeout: flags.FailoverTimeout = flags.FAILOVER_TIMEOUT,
    redis: flags.Redis = None,
    secret_file: flags.SecretFile = None,
    deployment: flags.Deployment = None,
    pods: Annotated[
        str | None,
        typer.Option(metavar="SELECTOR", help="Find --deployment among these Kubernetes pods, not in Redis."),
    ] = None,
    namespace: flags.Namespace = "default",
    max_connection_age: Annotated[
        int,
        typer.Option(
            min=0, max=10**6, metavar="SECONDS", help="Have clients reconnect, so that they spread. 0 never."
        ),
    ] = 0,
    drain_timeout: flags.DrainTimeout = flags.DRAIN_TIMEOUT,
    log_format: flags.LogFormat = LogStyle.auto,
    supervised: flags.Supervised = False,
) -> None:
    """Run a router alone. It needs the model's tokenizer, not its weights."""
    grpc_endpoint, http_endpoint = router_endpoints(
        host, (port, http_port), insecure, api_keys, tls_cert, tls_key
    )
    if pods is not None and not (pods and deployment):
        raise SetupError("--pods needs a label selector, and --deployment NAME")
    if not verifier and deployment is None:
        raise SetupError("a router needs --verifier HOST:PORT, or --redis URL with --deployment NAME")
    begin("router", log_format, supervised, grpc_endpoint, http_endpoint)
    shared = redis_settings(redis, secret_file, deployment) if deployment is not None and not pods else None
    with importing():
        from foredraft_router.server import serve_router

    folder, directory = locate(model, weights=False, revision=revision), None
    with ExitStack() as stack:
        if pods and deployment:
            with importing():
                from foredraft_router.kubernetes.api import Api
                from foredraft_router.kubernetes.directory import PodDirectory
                from foredraft_router.kubernetes.pods import PodWatch

            directory = PodDirectory(stack.enter_context(PodWatch(Api(namespace), pods)), deployment)
        serving = serve_router(
            folder,
            list(dict.fromkeys(served_name or [model])),
            verifiers=verifier or [],
            drafters=drafter or [],
            redis=shared,
            grpc_endpoint=grpc_endpoint,
            http_endpoint=http_endpoint,
            request_seconds=request_timeout,
            failover_seconds=failover_timeout,
            pods=directory,
            api_keys=api_keys,
            generation_config=generation_config == flags.GenerationConfigSource.auto,
            connection_seconds=max_connection_age,
        )
        run(serving, drain_timeout)


def drafter(
    model: flags.Model,
    revision: flags.Revision = None,
    target: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The served model. DFlash and EAGLE-3 need it.")
    ] = None,
    target_revision: Annotated[str | None, typer.Option(help="Its branch, tag or commit.")] = None,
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
    advertise: flags.Advertise = None,
    http_port: flags.MetricsPort = 0,
    stall_timeout: flags.StallTimeout = flags.STALL_TIMEOUT,
    redis: flags.Redis = None,
    secret_file: flags.SecretFile = None,
    deployment: flags.Deployment = None,
    drain_timeout: flags.DrainTimeout = flags.DRAIN_TIMEOUT,
    log_format: flags.LogFormat = LogStyle.auto,
    supervised: flags.Supervised = False,
) -> None:
    """Run a drafter alone. MODEL is the draft model."""
    if target_revision and not target:
        raise SetupError("--target-revision needs --target")
    endpoint, metrics_endpoint = pod_endpoints(host, (port, http_port), insecure)
    begin("drafter", log_format, supervised, endpoint, metrics_endpoint)
    shared = redis_settings(redis, secret_file, deployment)
    settings = PodSettings(shared, advertise or "", http_port, stall_timeout)
    files = fetch_for_drafter(Named(model, revision), Named(target, target_revision) if target else None)
    with importing():
        from foredraft_cli.loading import Compute
        from foredraft_cli.wiring import run_drafter

    compute = Compute(backend, kernels, threads, kv_cache_tokens, draft_weights, device, exact=not no_exact)
    run(run_drafter(files, served_name or model, endpoint, compute, settings, overlap=overlap), drain_timeout)


def verifier(
    model: flags.Model,
    draft: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A draft model to run inside this process.")
    ] = None,
    revision: flags.Revision = None,
    draft_revision: flags.DraftRevision = None,
    features_for: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="The remote drafters' model. For DFlash or EAGLE-3, keep what it reads."
        ),
    ] = None,
    features_revision: Annotated[str | None, typer.Option(help="Its branch, tag or commit.")] = None,
    tp: flags.TensorParallel = 1,
    ray: flags.Ray = None,
    draft_device: flags.DraftDevice = None,
    served_name: Annotated[str | None, typer.Option(hidden=True)] = None,
    host: flags.Host = flags.HOST,
    port: flags.Port = 50061,
    insecure: flags.Insecure = False,
    prefill_only: Annotated[
        bool, typer.Option("--prefill-only", help="Read long prompts, and pass them to other verifiers.")
    ] = False,
    max_requests: flags.MaxRequests = flags.MAX_REQUESTS,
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
    no_exact: flags.NoExact = False,
    backend: flags.Backend = None,
    kernels: flags.Kernels = None,
    advertise: flags.Advertise = None,
    http_port: flags.MetricsPort = 0,
    stall_timeout: flags.StallTimeout = flags.STALL_TIMEOUT,
    redis: flags.Redis = None,
    secret_file: flags.SecretFile = None,
    deployment: flags.Deployment = None,
    drain_timeout: flags.DrainTimeout = flags.DRAIN_TIMEOUT,
    log_format: flags.LogFormat = LogStyle.auto,
    supervised: flags.Supervised = False,
) -> None:
    """Run a verifier alone."""
    if not draft and (draft_revision or draft_device):
        raise SetupError("--draft-revision and --draft-device need --draft")
    if features_revision and not features_for:
        raise SetupError("--features-revision needs --features-for")
    budget = flags.read_budget(kv_budget, kv_statistics)
    endpoint, metrics_endpoint = pod_endpoints(host, (port, http_port), insecure)
    begin("verifier", log_format, supervised, endpoint, metrics_endpoint)
    shared = redis_settings(redis, secret_file, deployment)
    settings = PodSettings(shared, advertise or "", http_port, stall_timeout)
    # A verifier with a draft model of its own asks no remote one.
    drafter, drafter_revision = (draft, draft_revision) if draft else (features_for, features_revision)
    files = fetch_for_verifier(
        Named(model, revision),
        Named(drafter, drafter_revision) if drafter else None,
        tp,
        budget,
        runs_draft=bool(draft),
    )
    with importing():
        from foredraft_cli.loading import Compute
        from foredraft_cli.wiring import run_verifier

    compute = Compute(
        backend,
        kernels,
        threads,
        kv_cache_tokens,
        weights,
        device=device,
        draft_device=draft_device,
        exact=not no_exact,
        tp=tp,
        ray=ray,
        kv_dtype=kv_cache_dtype,
        budget=budget,
        hidden_states=files.hidden_states,
    )
    run(
        run_verifier(
            files,
            served_name or model,
            endpoint,
            compute,
            settings,
            step_tokens=step_tokens,
            draft_tokens=draft_tokens,
            lookup=not no_lookup,
            draft_weights=draft_weights,
            max_requests=max_requests,
            prefill_only=prefill_only,
        ),
        drain_timeout,
    )
