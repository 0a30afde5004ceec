"""`foredraft status`."""

import json
import sys
import time
from dataclasses import asdict
from typing import Annotated, NoReturn

import typer

from foredraft import Client, ClusterStatus, ForedraftError, Member
from foredraft_cli import flags
from foredraft_cli.display import print_table

_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_NOTHING = ClusterStatus(ready=False, members=[])


def _rates(now: Member, before: Member | None, seconds: float) -> tuple[str, str]:
    if now.role != "verifier" or not before or before.pid != now.pid:
        return "-", "-"
    tokens = now.generated_tokens - before.generated_tokens
    drafted = f"{(now.accepted_tokens - before.accepted_tokens) / tokens:.0%}" if tokens else "-"
    return f"{tokens / seconds:.1f}", drafted


def _show(cluster: ClusterStatus, earlier: ClusterStatus | None = None, seconds: float = 0) -> None:
    """With an earlier status, it adds the rates since then."""
    rate_titles = ("TOKENS/S", "DRAFTED") if earlier else ()
    # Routers that share a port differ only in these.
    with_urls = sum(one.role == "router" for one in cluster.members) > 1
    titles = (*rate_titles, *(["METRICS"] if with_urls else []))
    rows = [("ROLE", "ADDRESS", "PID", "RUNNING", "QUEUED", "KV BLOCKS", *titles, "MODEL", "STATE")]
    before = {one.address: one for one in (earlier or _NOTHING).members}
    for one in cluster.members:
        counts = map(str, (one.pid, one.running, one.queued))
        blocks = f"{one.kv_blocks_used}/{one.kv_blocks_total}" if one.kv_blocks_total else "-"
        rates = _rates(one, before.get(one.address), seconds) if earlier else ()
        more = (*rates, *([one.metrics_url or "-"] if with_urls else []))
        rows.append((one.role, one.address, *counts, blocks, *more, one.model, one.problem or "ready"))
    print_table(rows)
    if cluster.switched_off:
        print("Switched off:", ", ".join(cluster.switched_off))


def _watch(client: Client, as_json: bool) -> NoReturn:
    earlier, earlier_at = _NOTHING, time.monotonic()
    while True:
        try:
            cluster, problem = client.status(), ""
        except ForedraftError as error:
            cluster, problem = _NOTHING, f"error: {error}"
        now = time.monotonic()
        if as_json:
            print(json.dumps(asdict(cluster)))
        else:
            print(f"{_CLEAR_SCREEN if sys.stdout.isatty() else ''}{time.strftime('%X')} {problem}".rstrip())
            _show(cluster, earlier, now - earlier_at)
        sys.stdout.flush()
        earlier, earlier_at = cluster, now
        time.sleep(_WATCH_SECONDS)


def status(
    address: flags.Address = flags.ADDRESS,
    as_json: flags.Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show it every second, with rates.")] = False,
) -> None:
    """List the cluster's processes. Exits with 0 if it can serve."""
    try:
        with Client(address) as client:
            if watch:
                _watch(client, as_json)
            cluster = client.status()
    except KeyboardInterrupt:
        raise typer.Exit(0 if watch else 130) from None
    except ForedraftError:
        if as_json:
            print(json.dumps(asdict(_NOTHING)))
        raise
    if as_json:
        print(json.dumps(asdict(cluster)))
    else:
        _show(cluster)
    raise typer.Exit(0 if cluster.ready else 1)
