"""Times a small request of one tenant while another tenant loads the cluster in each of several ways.

Usage: isolation.py MODEL [LOAD ...]. It starts its own cluster on loopback, and prints a line for each load.
"""

import asyncio
import itertools
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from local_cluster import running

from foredraft import AsyncClient, Client, ForedraftError

SECONDS = 15
BURST = 1500
KEYS = {name: f"benchmark-key-of-{name}" for name in ("limited", "unlimited", "other")}
_NUMBERS = itertools.count(999_983, 2)


@dataclass(frozen=True)
class Target:
    address: str
    http_port: int
    tenant: str


Send = Callable[[AsyncClient, Target], Awaitable[str]]


async def generate(client: AsyncClient, prompt: Any = "Count: 1, 2,", **settings: Any) -> str:
    try:
        async with client.stream(prompt, **settings) as stream:
            async for _ in stream:
                pass
    except ForedraftError as error:
        return f"{error.reason}{'' if error.retry_after is None else ' with a retry hint'}"
    return "served"


async def post(target: Target, route: str, body: dict[str, Any]) -> str:
    """On a bare socket, since 1,500 calls of an HTTP library would take the cores from the cluster."""
    content = json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", target.http_port)
    try:
        head = (
            f"POST /v1/{route} HTTP/1.1\r\nhost: a\r\nconnection: close\r\nx-api-key: {KEYS[target.tenant]}"
        )
        writer.write(f"{head}\r\ncontent-length: {len(content)}\r\n\r\n".encode() + content)
        answer = await reader.read()
    finally:
        writer.close()
    status = answer[9:12].decode()
    return (
        "served" if status == "200" else status + (" with a retry hint" if b"retry-after" in answer else "")
    )


def _long_answer(client: AsyncClient, _: Target) -> Awaitable[str]:
    return generate(client, max_tokens=500, ignore_eos=True)


def _long_http_answer(_: AsyncClient, target: Target) -> Awaitable[str]:
    return post(
        target, "completions", {"prompt": "Count:", "max_tokens": 500, "ignore_eos": True, "stream": True}
    )


_MEGABYTE = {"messages": [{"role": "user", "content": " ".join(map(str, range(160_000)))}]}
# For each: the tenant, how many calls it keeps open, and one call. A burst is sent once.
LOADS: dict[str, tuple[str, int, Send]] = {
    "costly-schemas": (
        "limited",
        8,
        lambda client, _: generate(client, json_schema={"type": "integer", "multipleOf": next(_NUMBERS)}),
    ),
    "slow-masks": (
        "limited",
        8,
        lambda client, _: generate(client, n=8, json_schema={"const": "ab " * 60_000}),
    ),
    "many-choices": ("limited", 8, lambda client, _: generate(client, n=64, max_tokens=500, ignore_eos=True)),
    "count-tokens": ("limited", 8, lambda _, target: post(target, "messages/count_tokens", _MEGABYTE)),
    "grpc-burst": ("limited", BURST, _long_answer),
    "http-burst": ("limited", BURST, _long_http_answer),
    "grpc-burst-no-limit": ("unlimited", BURST, _long_answer),
    "http-burst-no-limit": ("unlimited", BURST, _long_http_answer),
}


async def _press(name: str, target: Target) -> tuple[Counter[str], float]:
    _, calls, send = LOADS[name]
    outcomes: Counter[str] = Counter()
    refusals = [0.0]

    async def keep_calling(client: AsyncClient) -> None:
        while True:
            began = time.monotonic()
            outcomes[outcome := await send(client, target)] += 1
            if outcome != "served":
                refusals.append(time.monotonic() - began)
            if calls == BURST:
                return

    async with AsyncClient(target.address, api_key=KEYS[target.tenant]) as client:
        tasks = [asyncio.create_task(keep_calling(client)) for _ in range(calls)]
        done, pending = await asyncio.wait(tasks, timeout=SECONDS)
        for task in done:
            task.result()
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
    return outcomes + Counter({"still open": len(pending)}), max(refusals)


def press(name: str, target: Target) -> tuple[Counter[str], float]:
    """Returns how the load's calls ended, and the slowest refusal."""
    return asyncio.run(_press(name, target))


def first_token_seconds(client: Client, *, constrained: bool) -> float:
    """Nothing of the request is cached: neither its prompt nor its schema."""
    number = next(_NUMBERS)
    schema = {"type": "object", "properties": {f"a{number}": {"type": "string"}}} if constrained else None
    answer = client.generate(f"{number} is a number. Another is", max_tokens=1, json_schema=schema)
    time.sleep(0.1)
    return answer.timing.first_token_s


@contextmanager
def cluster(model: str) -> Iterator[tuple[str, int]]:
    with tempfile.TemporaryDirectory() as folder:
        keys = Path(folder, "keys.toml")
        limits = {"limited": "max_requests = 8"}
        entries = (
            f'[tenants.{name}]\nkeys = ["{key}"]\n{limits.get(name, "")}' for name, key in KEYS.items()
        )
        keys.write_text("\n".join(["version = 1", *entries]))
        flags = ["--port=0", "--http-port=0", f"--api-keys={keys}", "--redis=off"]
        with running("serve", model, *flags, ready=r"on (\S+ \(gRPC\) and \S+)", seconds=600) as found:
            yield found.split()[0], int(found.rpartition(":")[2])


def main(model: str, *names: str) -> None:
    with (
        cluster(model) as (address, http_port),
        Client(address, api_key=KEYS["other"], timeout=120) as client,
    ):
        router = psutil.Process(client.status().members[0].pid)
        for name in names or LOADS:
            constrained = name in ("costly-schemas", "slow-masks")
            while any(member.running for member in client.status().members):
                time.sleep(0.2)
            calm = statistics.median(first_token_seconds(client, constrained=constrained) for _ in range(11))
            memory, times = [router.memory_info().rss], []
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as presser:
                presser.submit(int).result()
                load = presser.submit(press, name, Target(address, http_port, LOADS[name][0]))
                while not load.done():
                    times.append(first_token_seconds(client, constrained=constrained))
                    memory.append(router.memory_info().rss)
            outcomes, refusal = load.result()
            figures = (
                f"calm {calm:.2f} s, median {statistics.median(times):.2f} s",
                f"slowest of {len(times)} {max(times):.2f} s",
                f"router +{(max(memory) - memory[0]) >> 20} MB, slowest refusal {refusal:.2f} s",
            )
            print(f"{name}: {', '.join(figures)}, {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
