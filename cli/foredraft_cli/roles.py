"""The commands that run one role each. They import their services late, so that other commands start fast."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from foredraft.errors import SetupError
from foredraft_cli import flags
from foredraft_cli.fetching import (
    DRAFT_DEVICE_UNUSED,
    Named,
    VerifierFiles,
    fetch_for_drafter,
    fetch_for_verifier,
)
from foredraft_cli.flag_groups import (
    CommonFlags,
    EngineFlags,
    PodFlags,
    RouterFlags,
    VerifierFlags,
    expand_groups,
)
from foredraft_cli.redis_settings import redis_settings
from foredraft_cli.role_process import begin, importing, run
from foredraft_cli.router_settings import read_chat_template, read_loras
from foredraft_common.model_files import locate
from foredraft_common.settings import PodSettings


def _check_addresses(addresses: list[str] | None) -> list[str]:
    return [flags.check_address(address) for address in addresses or ()]


def _pod_settings(pod: PodFlags, engine: EngineFlags, common: CommonFlags) -> PodSettings:
    redis = redis_settings(common.redis, common.secret_file, common.deployment)
    return PodSettings(redis, pod.advertise or "", pod.http_port, engine.stall_timeout)


@expand_groups
def router(
    model: flags.Model,
    *,
    verifier: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", callback=_check_addresses, help="Once for each verifier."),
    ] = None,
    drafter: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", callback=_check_addresses, help="Once for each drafter."),
    ] = None,
    revision: flags.Revision = None,
    router_flags: RouterFlags,
    common: CommonFlags,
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
    supervised: flags.Supervised = False,
    # How `serve --routers` describes a RouterGroup.
    group_folder: Annotated[Path | None, typer.Option(hidden=True)] = None,
    group_port: Annotated[list[int] | None, typer.Option(hidden=True)] = None,
    own_port: Annotated[int, typer.Option(hidden=True)] = 0,
) -> None:
    """Run a router alone. It needs the model's tokenizer, not its weights."""
    grpc_endpoint, http_endpoint = (
        replace(one, shared=bool(group_folder)) for one in router_flags.endpoints()
    )
    deployment, cors, template = common.deployment, router_flags.cors(), router_flags.chat_template
    if pods is not None and not (pods and deployment):
        raise SetupError("--pods needs a label selector, and --deployment NAME")
    if not verifier and deployment is None:
        raise SetupError("a router needs --verifier HOST:PORT, or --redis URL with --deployment NAME")
    begin("router", common.log_format, supervised, grpc_endpoint, http_endpoint)
    in_redis = deployment is not None and not pods
    shared = redis_settings(common.redis, common.secret_file, deployment) if in_redis else None
    with importing():
        from foredraft_router.group import RouterGroup
        from foredraft_router.server import serve_router

    folder, directory = locate(model, weights=False, revision=revision), None
    router_flags.check_length(folder)
    with ExitStack() as stack:
        if pods and deployment:
            with importing():
                from foredraft_router.kubernetes.api import Api
                from foredraft_router.kubernetes.directory import PodDirectory
                from foredraft_router.kubernetes.pods import PodWatch

            directory = PodDirectory(stack.enter_context(PodWatch(Api(namespace), pods)), deployment)
        serving = serve_router(
            folder,
            list(dict.fromkeys(router_flags.served_name or [model])),
            verifiers=verifier or [],
            drafters=drafter or [],
            redis=shared,
            grpc_endpoint=grpc_endpoint,
            http_endpoint=http_endpoint,
            request_seconds=router_flags.request_timeout,
            failover_seconds=router_flags.failover_timeout,
            pods=directory,
            api_keys=router_flags.api_keys,
            keys=router_flags.read_keys(),
            max_model_len=router_flags.max_model_len,
            chat_template=None if template is None else read_chat_template(template),
            loras=read_loras(router_flags.lora or ()),
            lora_dir=router_flags.lora_dir,
            cors=cors,
            generation_config=router_flags.generation_config == flags.GenerationConfigSource.auto,
            connection_seconds=max_connection_age,
            group=RouterGroup(group_folder, own_port, group_port or ()) if group_folder else None,
        )
        run(serving, common.drain_timeout)


@expand_groups
def drafter(
    model: flags.Model,
    *,
    revision: flags.Revision = None,
    target: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The served model. DFlash and EAGLE-3 need it.")
    ] = None,
    target_revision: Annotated[str | None, typer.Option(help="Its branch, tag or commit.")] = None,
    port: flags.Port = 50071,
    pod: PodFlags,
    overlap: Annotated[
        bool, typer.Option(help="Draft ahead while a verifier that has other cores is computing.")
    ] = True,
    engine: EngineFlags,
    common: CommonFlags,
    supervised: flags.Supervised = False,
) -> None:
    """Run a drafter alone. MODEL is the draft model, or a served model that has an MTP head."""
    if target_revision and not target:
        raise SetupError("--target-revision needs --target")
    endpoint, metrics_endpoint = pod.endpoints(port)
    begin("drafter", common.log_format, supervised, endpoint, metrics_endpoint)
    settings = _pod_settings(pod, engine, common)
    files = fetch_for_drafter(
        Named(model, revision), Named(target, target_revision) if target else None, mtp=not engine.no_mtp
    )
    with importing():
        from foredraft_cli.loading import Compute
        from foredraft_cli.wiring import run_drafter

    compute = Compute.from_flags(engine)
    serving = run_drafter(files, pod.served_name or model, endpoint, compute, settings, overlap=overlap)
    run(serving, common.drain_timeout)


@expand_groups
def verifier(
    model: flags.Model,
    *,
    draft: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A draft model to run inside this process.")
    ] = None,
    revision: flags.Revision = None,
    draft_revision: flags.DraftRevision = None,
    features_for: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="The remote drafters' model. Keep the hidden states that it reads."
        ),
    ] = None,
    features_revision: Annotated[str | None, typer.Option(help="Its branch, tag or commit.")] = None,
    port: flags.Port = 50061,
    pod: PodFlags,
    prefill_only: Annotated[
        bool, typer.Option("--prefill-only", help="Read long prompts, and pass them to other verifiers.")
    ] = False,
    verifier_flags: VerifierFlags,
    engine: EngineFlags,
    common: CommonFlags,
    supervised: flags.Supervised = False,
) -> None:
    """Run a verifier alone."""
    if draft_revision and not draft:
        raise SetupError("--draft-revision needs --draft")
    if features_revision and not features_for:
        raise SetupError("--features-revision needs --features-for")
    budget = verifier_flags.read_budget()
    endpoint, metrics_endpoint = pod.endpoints(port)
    begin("verifier", common.log_format, supervised, endpoint, metrics_endpoint)
    settings = _pod_settings(pod, engine, common)
    # A verifier with a draft model of its own asks no remote one.
    drafter, drafter_revision = (draft, draft_revision) if draft else (features_for, features_revision)
    files = fetch_for_verifier(
        Named(model, revision),
        Named(drafter, drafter_revision) if drafter else None,
        verifier_flags.tp,
        budget,
        runs_draft=bool(draft) or not (features_for or prefill_only),
        mtp=not engine.no_mtp,
    )
    if prefill_only and files.has_assistant:
        # It leaves nothing in the blocks.
        files = VerifierFiles(files.target)
    if verifier_flags.draft_device and (not files.draft or files.has_assistant):
        raise SetupError(DRAFT_DEVICE_UNUSED)
    with importing():
        from foredraft_cli.loading import Compute
        from foredraft_cli.wiring import run_verifier

    compute = replace(
        Compute.from_flags(engine),
        weights=verifier_flags.weights,
        draft_device=verifier_flags.draft_device,
        tp=verifier_flags.tp,
        ray=verifier_flags.ray,
        kv_dtype=verifier_flags.kv_cache_dtype,
        expert_cache=verifier_flags.expert_cache,
        budget=budget,
        hidden_states=files.hidden_states,
    )
    serving = run_verifier(
        files,
        pod.served_name or model,
        endpoint,
        compute,
        settings,
        verifier_flags,
        draft_weights=engine.draft_weights,
        prefill_only=prefill_only,
    )
    run(serving, common.drain_timeout)
