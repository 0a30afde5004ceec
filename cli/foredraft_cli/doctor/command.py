"""The `doctor` command. To add a check, write a function that returns a `CheckResult`, and list it here."""

import json
import os
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from foredraft_cli import flags
from foredraft_cli.doctor.findings import Check, CheckRunner, Status

_NAME_WIDTH = 25


def _check_peer(address: str | None) -> str | None:
    return None if address is None else flags.check_address(address)


def doctor(
    gpu: Annotated[
        int | None, typer.Option(min=0, help="The GPU to check. Default: the first, if any.")
    ] = None,
    redis: flags.Redis = None,
    peer: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", callback=_check_peer, help="A verifier or drafter to pull from."),
    ] = None,
    insecure: flags.Insecure = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="CHECK", help="Run only this. Repeatable.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=10**6, metavar="SECONDS", help="The longest that one check may take.")
    ] = 300,
    as_json: flags.Json = False,
) -> None:
    """Checks this machine's device, kernels, speed and links. Exits with 1 if any check fails."""
    # Imported late, so that the other commands start without torch.
    from foredraft_cli.doctor import collectives, compute, host
    from foredraft_cli.doctor.peer import check_peer

    machine = compute.Machine(gpu)
    checks: dict[str, Check] = {
        "device": machine.check_device,
        **machine.kernel_checks(),
        "model": machine.check_model,
        "model-int8": partial(machine.check_model, int8=True),
        "speed": machine.check_speed,
        # It ends its own processes, so it must give up first.
        "collectives": partial(collectives.check_collectives, 0.9 * timeout),
        "shared-memory": host.check_shared_memory,
        "redis": partial(host.check_redis, redis),
        "peer": partial(check_peer, peer, machine.device, insecure),
    }
    if unknown := set(only or ()) - checks.keys():
        raise typer.BadParameter(
            f"there is no check {min(unknown)!r} here; there are {', '.join(checks)}", param_hint="--only"
        )

    examiner, findings = CheckRunner(timeout), []
    for name in (name for name in checks if not only or name in only):
        findings.append(finding := examiner.run_check(name, checks[name]))
        if not as_json:
            print(f"{finding.status:9}{name:{_NAME_WIDTH}}{finding.detail}", flush=True)
    healthy = all(finding.status != Status.failed for finding in findings)
    if as_json:
        print(json.dumps({"ok": healthy, "checks": [asdict(finding) for finding in findings]}), flush=True)
    if examiner.stuck:
        # An orderly exit would wait for the device.
        os._exit(1)
    raise typer.Exit(0 if healthy else 1)
