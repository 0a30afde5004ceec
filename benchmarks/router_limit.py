"""Measures what one router can carry: a real `foredraft router` between instant verifiers and bare clients.

The verifiers run no model. Each stream gets one token a step, and a step takes a millisecond.
Usage: router_limit.py [MODEL] [--seconds 8]. Only the model's tokenizer is read.
"""

import argparse
import asyncio
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import psutil

from foredraft.channels import CHANNEL_OPTIONS
from foredraft_cli.display import print_table
from foredraft_common import rpc
from foredraft_common.model_files import locate, tokenizer_hash
from foredraft_proto.internal import member_pb2, member_pb2_grpc, verifier_pb2, verifier_pb2_grpc
from foredraft_proto.v1 import generation_pb2, generation_pb2_grpc

VERIFIERS = 4
STEP_SECONDS = 0.001
CONNECTIONS = 8
OPENED_PER_SECOND = 250
START_SECONDS = 120
# Printable ASCII in byte-level vocabularies, so that every token has text.
FIRST_TOKEN, TOKENS = 40, 50
HEADINGS = (
    "LOAD",
    "OPEN STREAMS",
    "STREAMS/s",
    "TOKENS/s",
    "ROUTER CPU %",
    "STREAMS/CPU-s",
    "TOKENS/CPU-s",
    "MB",
)


@dataclass(frozen=True)
class Load:
    name: str
    streams: int
    prompt_tokens: int
    output_tokens: int
    # Between a stream's tokens.
    pause: float = 0.0


LOADS = (
    Load("1,000-token prompts, 1-token answers", 64, 1000, 1),
    Load("256-token answers", 64, 100, 256),
    Load("1,000 streams, a token every 2 s", 1000, 100, 1000, 2.0),
)


class InstantVerifier(member_pb2_grpc.MemberServiceServicer, verifier_pb2_grpc.VerifierServiceServicer):
    def __init__(self, tokenizer: str) -> None:
        self.pause, self.running = 0.0, 0
        self._tokenizer = tokenizer

    async def Describe(self, request: Any, context: Any) -> member_pb2.DescribeResponse:
        role = generation_pb2.ROLE_VERIFIER
        return member_pb2.DescribeResponse(
            versions=rpc.VERSIONS,
            member=generation_pb2.Member(role=role, ready=True, fingerprint="instant", running=self.running),
            instance_id=str(id(self)),
            tokenizer_hash=self._tokenizer,
            vocab_size=FIRST_TOKEN + TOKENS,
            context_length=8192,
        )

    async def Decode(self, request_iterator: Any, context: Any) -> None:
        # By call, the tokens still to come.
        left: dict[int, int] = {}
        admitted: list[int] = []
        has_work = asyncio.Event()

        async def step_again_and_again() -> None:
            due = 0.0
            while await has_work.wait():
                outputs = verifier_pb2.DecodeResponse(responses=[{"call_id": one} for one in admitted])
                admitted.clear()
                if time.monotonic() >= due:
                    due = time.monotonic() + self.pause
                    for call_id, count in list(left.items()):
                        response = outputs.responses.add(
                            call_id=call_id, token_ids=[FIRST_TOKEN + count % TOKENS]
                        )
                        left[call_id] -= 1
                        if count == 1:
                            response.finish_reason = generation_pb2.FINISH_REASON_LENGTH
                            del left[call_id]
                self.running = len(left)
                if not left:
                    has_work.clear()
                await context.write(outputs)
                await asyncio.sleep(max(STEP_SECONDS, min(self.pause, 0.1)))

        stepping = asyncio.create_task(step_again_and_again())
        try:
            async for commands in request_iterator:
                left |= {one.call_id: one.max_tokens for one in commands.requests}
                admitted += [one.call_id for one in commands.requests]
                for call_id in commands.aborted:
                    left.pop(call_id, None)
                has_work.set()
        finally:
            stepping.cancel()


@asynccontextmanager
async def router_before(
    verifiers: list[InstantVerifier], model: str
) -> AsyncIterator[tuple[str, psutil.Process]]:
    servers, command = (
        [],
        [sys.executable, "-m", "foredraft_cli", "router", model, "--port=0", "--http-port=0"],
    )
    for verifier in verifiers:
        servers.append(
            server := grpc.aio.server(options=[("grpc.http2.min_ping_interval_without_data_ms", 5000)])
        )
        member_pb2_grpc.add_MemberServiceServicer_to_server(verifier, server)
        verifier_pb2_grpc.add_VerifierServiceServicer_to_server(verifier, server)
        command.append(f"--verifier=127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        await server.start()
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as router:
        try:
            async with asyncio.timeout(START_SECONDS):
                while not (found := re.search(r"listening on (\S+) ", output := Path(log.name).read_text())):
                    if router.poll() is not None:
                        sys.exit(f"the router ended:\n{output}")
                    await asyncio.sleep(0.1)
            yield found[1], psutil.Process(router.pid)
        finally:
            router.kill()
            await asyncio.gather(*(server.stop(0) for server in servers))


async def measure(load: Load, address: str, router: psutil.Process, seconds: float) -> tuple[str, ...]:
    """Any failed stream ends the benchmark."""
    channels = [grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS) for _ in range(CONNECTIONS)]
    streams = tokens = 0
    answered: set[int] = set()

    async def call_again_and_again(number: int) -> None:
        nonlocal streams, tokens
        stub = generation_pb2_grpc.GenerationServiceStub(channels[number % CONNECTIONS])
        request = generation_pb2.GenerateRequest()
        request.token_ids.ids.extend(FIRST_TOKEN + (number + at) % TOKENS for at in range(load.prompt_tokens))
        request.stopping.max_tokens = load.output_tokens
        await asyncio.sleep(number / OPENED_PER_SECOND)
        while True:
            async for event in stub.GenerateStream(
                request, timeout=START_SECONDS + seconds, wait_for_ready=True
            ):
                if count := len(event.chunk.token_ids):
                    tokens += count
                    answered.add(number)
            streams += 1

    def read() -> tuple[float, ...]:
        return time.monotonic(), sum(router.cpu_times()[:2]), streams, tokens

    async with asyncio.TaskGroup() as group:
        callers = [group.create_task(call_again_and_again(number)) for number in range(load.streams)]
        async with asyncio.timeout(START_SECONDS):
            while len(answered) < load.streams:
                await asyncio.sleep(0.1)
        before = read()
        answered.clear()
        await asyncio.sleep(seconds)
        wall, cpu, ended, got = (now - then for now, then in zip(read(), before, strict=True))
        row = (len(answered), ended / wall, got / wall, 100 * cpu / wall, ended / cpu, got / cpu)
        megabytes = router.memory_info().rss / 1e6
        for caller in callers:
            caller.cancel()
    await asyncio.gather(*(channel.close() for channel in channels))
    return load.name, *(f"{value:,.0f}" for value in (*row, megabytes))


async def main(model: str, seconds: float) -> None:
    tokenizer = tokenizer_hash(locate(model, weights=False))
    verifiers, rows = [InstantVerifier(tokenizer) for _ in range(VERIFIERS)], []
    async with router_before(verifiers, model) as (address, router):
        for load in LOADS:
            for verifier in verifiers:
                verifier.pause = load.pause
            rows.append(await measure(load, address, router, seconds))
    print_table([HEADINGS, *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=8, help="for each load")
    asyncio.run(main(**vars(parser.parse_args())))
