"""`foredraft serve`: a whole cluster on one machine."""

import asyncio
import enum
import os
import secrets
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated

import typer

from foredraft.errors import SetupError
from foredraft_cli import flags
from foredraft_cli.fetching import DRAFT_DEVICE_UNUSED, Named, fetch_for_verifier, fetch_mtp_head
from foredraft_cli.flag_groups import (
    CommonFlags,
    EngineFlags,
    RouterFlags,
    VerifierFlags,
    by_flag_name,
    expand_groups,
)
from foredraft_cli.flags import BackendName
from foredraft_cli.gpus import GpuRequirements, assign_gpus, visible_gpus
from foredraft_cli.launcher import Launcher
from foredraft_cli.redis_settings import redis_settings
from foredraft_cli.router_settings import API_KEY_VARIABLE, read_chat_template, read_loras
from foredraft_cli.shared_ports import metrics_endpoints, reserved
from foredraft_cli.supervisor import RoleChild
from foredraft_common.authentication import POD_TOKEN_VARIABLE
from foredraft_engine.assistant_config import is_assistant
from foredraft_engine.config import ModelConfig
from foredraft_engine.machine import count_cores

_MAX_LORAS = 8


class Placement(enum.StrEnum):
    remote = "remote"
    colocated = "colocated"


def _local_device(device: str, backend: BackendName | None) -> str:
    return device if backend in (None, BackendName.cuda) else "cpu"


def _with_lora(verifier: VerifierFlags, router: RouterFlags, context: typer.Context) -> VerifierFlags:
    if verifier.max_loras or not (router.lora or router.lora_dir):
        return verifier
    if (source := context.get_parameter_source("max_loras")) and source.name != "DEFAULT":
        raise SetupError("--max-loras 0 turns LoRA off, which --lora and --lora-dir need")
    return replace(verifier, max_loras=_MAX_LORAS)


def _check_early(router: RouterFlags, model: Named, max_lora_rank: int) -> None:
    """The router starts last, and nobody should wait for the models only to learn of a mistake here."""
    router.cors()
    if router.api_keys:
        from foredraft_router.admission.tenants import Tenants

        Tenants(router.api_keys)
    if router.chat_template is not None:
        read_chat_template(router.chat_template)
    if router.max_model_len:
        router.check_length(model.small_files())
    if loras := read_loras(router.lora or ()):
        from foredraft_router.lora.files import read_flagged

        # First, since an adapter is checked against the shapes of a model that can be served.
        ModelConfig.read(folder := model.small_files())
        read_flagged(loras, folder, router.served_name or [model.name], max_lora_rank)


def _place(
    model: Named,
    draft: Named | None,
    placement: Placement | None,
    drafters: int | None,
    verifier: VerifierFlags,
    engine: EngineFlags,
) -> tuple[Named | None, bool]:
    """Returns the draft model that the flags ask for, if any, and whether it runs in drafter processes."""
    remote = placement == Placement.remote or bool(drafters)
    if draft and is_assistant(draft.small_files()):
        if remote:
            raise SetupError(
                "Gemma 4's assistant reads the served model's KV cache, and so runs inside the verifiers: "
                "leave out --placement and --drafters"
            )
        if verifier.draft_device:
            raise SetupError(DRAFT_DEVICE_UNUSED)
        return draft, False
    if draft:
        return draft, placement != Placement.colocated
    asking = {"--drafters": drafters, f"--placement {placement}": placement}
    asking |= {"--draft-device": bool(verifier.draft_device)}
    flag = next((name for name, value in asking.items() if value), None)
    if flag and not engine.no_mtp and fetch_mtp_head(model):
        return model, remote
    # `--placement remote` alone has always been accepted.
    if flag and (drafters or placement != Placement.remote or verifier.draft_device):
        raise SetupError(f"{flag} needs --draft, or a model with an MTP head")
    return None, False


@expand_groups
def serve(
    model: flags.Model,
    *,
    context: typer.Context,
    draft: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="A small model, DFlash, EAGLE-3 or Gemma's assistant. Default: the model's MTP head.",
        ),
    ] = None,
    placement: Annotated[
        Placement | None,
        typer.Option(help="In drafter processes, or inside each verifier. Default: remote with --draft."),
    ] = None,
    verifiers: Annotated[int, typer.Option(min=1, max=256, help="Verifier processes.")] = 1,
    drafters: Annotated[
        int | None, typer.Option(min=0, max=256, help="Drafter processes. Default: 1 with a remote --draft.")
    ] = None,
    revision: flags.Revision = None,
    draft_revision: flags.DraftRevision = None,
    prefill_verifiers: Annotated[
        int, typer.Option(min=0, max=256, help="Further verifiers that only read long prompts.")
    ] = 0,
    routers: Annotated[int, typer.Option(min=1, max=64, help="Router processes. They share both ports.")] = 1,
    metrics_port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, help="With --routers, the first of their own HTTP ports. 0 takes free ones."
        ),
    ] = 0,
    router: RouterFlags,
    verifier: VerifierFlags,
    engine: EngineFlags,
    common: CommonFlags,
    demo: Annotated[
        bool, typer.Option("--demo", help="Once ready, show a sample answer's speed-up.")
    ] = False,
) -> None:
    """Run a whole cluster on this machine. Ctrl-C ends all of it."""
    if draft_revision and not draft:
        raise SetupError("--draft-revision needs --draft")
    redis_settings(common.redis, common.secret_file, common.deployment)
    verifier = _with_lora(verifier, router, context)
    budget = verifier.read_budget()
    if drafters and placement == Placement.colocated:
        raise SetupError("--drafters needs --draft or an MTP head, with --placement remote")
    keys = router.read_keys()
    if demo and (keys or router.api_keys or router.tls_cert):
        raise SetupError("--demo has no key or certificate to call with: leave it out")
    endpoints = router.endpoints()
    endpoints += metrics_endpoints(endpoints[1], routers, metrics_port)
    with ExitStack() as stack:
        for endpoint in endpoints:
            stack.enter_context(endpoint.bind())
    _check_early(router, Named(model, revision), verifier.max_lora_rank)
    if keys or router.api_keys:
        os.environ.setdefault(POD_TOKEN_VARIABLE, secrets.token_hex(32))
    drafter = Named(draft, draft_revision) if draft else None
    drafter, remote = _place(Named(model, revision), drafter, placement, drafters, verifier, engine)
    draft_backend = flags.draft_backend(engine.backend, verifier.draft_device)
    demand = GpuRequirements(
        verifiers=verifiers + prefill_verifiers,
        tp=verifier.tp,
        # An existing Ray cluster hands out its own GPUs.
        device="cpu" if verifier.ray else _local_device(engine.device, engine.backend),
        drafters=(1 if drafters is None else drafters) if remote else 0,
        draft_device=_local_device(verifier.draft_device or engine.device, draft_backend)
        if drafter
        else "cpu",
        colocated=not remote,
        sized_caches=engine.kv_cache_tokens is not None,
    )
    uses_gpus = {demand.device, demand.draft_device} != {"cpu"}
    verifier_gpus, drafter_gpus = assign_gpus(visible_gpus() if uses_gpus else [], demand)
    files = fetch_for_verifier(
        Named(model, revision), drafter, verifier.tp, budget, runs_draft=True, mtp=not engine.no_mtp
    )
    # Each verifier decides on a head that nobody asked for.
    folder, draft_folder = str(files.target), str(files.draft) if drafter else None

    names = router.served_name or [model]
    # The launcher passes the Redis URL in the environment, because it may hold a password.
    every_role = replace(common, redis=None, secret_file=common.secret_file if common.redis else None)
    engine = replace(engine, threads=engine.threads or max(1, count_cores() // demand.verifiers))
    pod_flags = by_flag_name(every_role, engine) | {"port": 0}
    verifier_flags = {
        **pod_flags,
        **by_flag_name(verifier),
        "served-name": names[0],
        "features-for": draft_folder,
        "draft": None if remote else draft_folder,
        "draft-device": None if remote else verifier.draft_device,
        "insecure": router.insecure and verifier.ray is not None,
    }
    workers = []
    for gpus in verifier_gpus[:verifiers]:
        renumbered = {"draft-device": gpus.draft_device} if gpus.draft_device else {}
        workers.append(RoleChild("verifier", folder, verifier_flags | renumbered, gpus.environment))
    prefill_flags = verifier_flags | {"prefill-only": True, "draft": None, "draft-device": None}
    workers += [
        RoleChild("verifier", folder, prefill_flags, gpus.environment) for gpus in verifier_gpus[verifiers:]
    ]
    if remote and draft_folder:
        drafter_flags = pod_flags | {
            "served-name": draft or model,
            "target": folder,
            "device": verifier.draft_device or engine.device,
            "backend": draft_backend,
        }
        workers += [
            RoleChild("drafter", draft_folder, drafter_flags, gpus.environment) for gpus in drafter_gpus
        ]
    # The keys go in the environment, since every user of the machine can read a command line.
    router_flags = by_flag_name(every_role, replace(router, served_name=names, api_key=None))
    with ExitStack() as stack:
        each_router = [router_flags]
        if routers > 1:
            port, http_port, *own_ports = stack.enter_context(reserved(endpoints))
            shared = {"port": port, "http-port": http_port, "group-port": own_ports}
            each_router = [router_flags | shared | {"own-port": own} for own in own_ports]
        children = [
            RoleChild("router", folder, one, {API_KEY_VARIABLE: " ".join(keys)}) for one in each_router
        ]
        asyncio.run(Launcher(workers, children, common.redis).run(demo, common.drain_timeout))
