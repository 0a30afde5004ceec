"""`foredraft generate` and `foredraft status`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from foredraft import Client, ForedraftError, InvalidRequestError
from foredraft_cli import flags
from foredraft_cli.display import print_table, show


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"standard input is not UTF-8: {error}") from None


def generate(
    prompt: Annotated[str, typer.Argument(help="The user's message, or - to read standard input.")],
    address: flags.Address = flags.ADDRESS,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    seed: flags.Seed = None,
    speculation: flags.SpeculationMode = flags.Speculation.auto,
    as_json: flags.Json = False,
) -> None:
    """Answer one chat message."""
    messages = [{"role": "user", "content": _read_standard_input() if prompt == "-" else prompt}]
    with Client(address) as client:
        stream = client.stream(
            messages, max_tokens=max_tokens, temperature=temperature, seed=seed, speculation=speculation.value
        )
        if not as_json:
            for chunk in stream:
                show(chunk.text)
            print()
            return
        answer = stream.result()
    report = {
        "text": answer.text,
        "token_ids": answer.token_ids,
        "finish_reason": answer.finish_reason,
        "usage": asdict(answer.usage),
        "speculation": asdict(answer.speculation),
        "timing": asdict(answer.timing),
        "seed": answer.seed,
    }
    print(json.dumps(report))


def status(address: flags.Address = flags.ADDRESS, as_json: flags.Json = False) -> None:
    """List the cluster's processes. Exits with 0 if it can serve."""
    try:
        with Client(address) as client:
            cluster = client.status()
    except ForedraftError:
        if as_json:
            print(json.dumps({"ready": False, "members": []}))
        raise
    if as_json:
        print(json.dumps(asdict(cluster)))
    else:
        rows = [("ROLE", "ADDRESS", "PID", "RUNNING", "KV BLOCKS", "MODEL", "STATE")]
        for one in cluster.members:
            blocks = f"{one.kv_blocks_used}/{one.kv_blocks_total}" if one.kv_blocks_total else "-"
            state = one.problem or "ready"
            rows.append((one.role, one.address, str(one.pid), str(one.running), blocks, one.model, state))
        print_table(rows)
    raise typer.Exit(0 if cluster.ready else 1)
