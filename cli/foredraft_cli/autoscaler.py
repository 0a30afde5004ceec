"""`foredraft autoscaler`, which the chart runs."""

import re
import socket
import uuid
from dataclasses import replace
from typing import Annotated

import typer

from foredraft.errors import SetupError
from foredraft_cli import flags
from foredraft_cli.endpoints import pod_endpoints
from foredraft_cli.flags import LogStyle
from foredraft_cli.role_process import begin, run
from foredraft_common.tls import pod_certificate
from foredraft_router.scaling import Bounds, ScalingSettings


def _bounds(flag: str, text: str) -> Bounds:
    if not (found := re.fullmatch(r"([0-9]{1,6}):([0-9]{1,6})", text)):
        raise SetupError(f"{flag} needs MIN:MAX, not {text!r}")
    return Bounds(int(found[1]), int(found[2]))


def autoscaler(
    release: Annotated[str, typer.Argument(metavar="RELEASE", help="The Helm release's name.")],
    verifiers: Annotated[str, typer.Option(metavar="MIN:MAX", help="The verifier pool's bounds.")],
    drafters: Annotated[str | None, typer.Option(metavar="MIN:MAX", help="If there is such a pool.")] = None,
    prefill: Annotated[str | None, typer.Option(metavar="MIN:MAX", help="If there is such a pool.")] = None,
    namespace: flags.Namespace = "default",
    first_token_seconds: Annotated[
        float, typer.Option(help="The target for the time to the first token.")
    ] = ScalingSettings.first_token_seconds,
    token_seconds: Annotated[
        float, typer.Option(help="The target for each later token.")
    ] = ScalingSettings.token_seconds,
    window_seconds: Annotated[
        float, typer.Option(help="Load is averaged over this long.")
    ] = ScalingSettings.window_seconds,
    loading_seconds: Annotated[
        float, typer.Option(help="How long a new pod usually takes to become ready.")
    ] = ScalingSettings.loading_seconds,
    scale_down_seconds: Annotated[
        float, typer.Option(help="A pool keeps the most that it needed within this long.")
    ] = ScalingSettings.scale_down_seconds,
    utilization: Annotated[
        float, typer.Option(help="The share of a pod's capacity to plan for.")
    ] = ScalingSettings.utilization,
    host: flags.Host = flags.HOST,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for gRPC health checks.")] = 50081,
    insecure: flags.Insecure = False,
    log_format: flags.LogFormat = LogStyle.auto,
) -> None:
    """Size the pools of a Helm release."""
    settings = ScalingSettings(
        verifiers=_bounds("--verifiers", verifiers),
        drafters=None if drafters is None else _bounds("--drafters", drafters),
        prefill=None if prefill is None else _bounds("--prefill", prefill),
        first_token_seconds=first_token_seconds,
        token_seconds=token_seconds,
        window_seconds=window_seconds,
        loading_seconds=loading_seconds,
        scale_down_seconds=scale_down_seconds,
        utilization=utilization,
    )
    endpoint = replace(pod_endpoints(host, [port], insecure)[0], tls=pod_certificate())
    begin("autoscaler", log_format, False, endpoint)
    from foredraft_router.kubernetes.api import Api
    from foredraft_router.kubernetes.autoscaler import serve_autoscaler

    identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
    run(serve_autoscaler(Api(namespace), release, identity, settings, endpoint), drain_seconds=1)
