"""However a caller leaves, at whatever stage, verifier and drafter return to idle."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import grpc
import pytest

from foredraft import AsyncClient, Client, DeadlineExceededError, ForedraftError
from foredraft.requests import build_request
from foredraft_proto.v1 import generation_pb2_grpc
from support.processes import wait_until

LONG_PROMPT = "x" * 90_000


@contextmanager
def grpc_call(cluster, prompt, stream):
    with grpc.insecure_channel(cluster.address) as channel:
        stub = generation_pb2_grpc.GenerationServiceStub(channel)
        request = build_request(prompt, {"ignore_eos": True})
        # Named, because a call that nobody holds is cancelled.
        call = (stub.GenerateStream if stream else stub.Generate.future)(request, timeout=200)
        yield call


@contextmanager
def http_call(cluster, prompt, stream):
    body = json.dumps(
        {"prompt": prompt, "stream": stream, "ignore_eos": True, "max_tokens": 99_990 - len(prompt)}
    )
    url = urlsplit(cluster.url)
    with socket.create_connection((url.hostname, url.port), timeout=30) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        yield connection


def running(cluster):
    return [member.running for member in cluster.members()]


@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "unary"])
@pytest.mark.parametrize("call", [grpc_call, http_call])
def test_closing_the_connection_cancels_everywhere(cluster, call, stream, stage):
    wait_until(cluster.is_idle)
    with ExitStack() as stack:
        ahead = int(stage == "queued")
        if ahead:
            # Its prefill takes every step's whole budget, so the next request waits.
            stack.enter_context(grpc_call(cluster, LONG_PROMPT, True))
            wait_until(lambda: running(cluster) == [1, 1, 1])
        with call(cluster, LONG_PROMPT if stage == "prefill" else "abc", stream):
            wait_until(lambda: running(cluster) == [1 + ahead, 1 + ahead, 1])
            wait_until(lambda: cluster.member("verifier").kv_blocks_used > 2)
        wait_until(lambda: running(cluster) == [ahead] * 3, 10)
    wait_until(cluster.is_idle, 10)


def test_a_deadline_ends_the_request_everywhere(cluster):
    with Client(cluster.address, timeout=0.5) as hurried, pytest.raises(DeadlineExceededError):
        hurried.generate("abc", ignore_eos=True)
    wait_until(cluster.is_idle, 10)


def test_leaving_or_dropping_a_stream_cancels_it(cluster, client):
    with client.stream("abc", ignore_eos=True, n=2) as stream:
        next(stream)
        # One choice may speak before the other has reached the verifier.
        wait_until(lambda: running(cluster)[:2] == [1, 2])
    wait_until(cluster.is_idle, 10)
    next(client.stream("abc", ignore_eos=True))
    wait_until(cluster.is_idle, 10)


def test_cancelling_an_asyncio_task_cancels_its_request(cluster):
    async def cancel():
        async with AsyncClient(cluster.address) as client:
            task = asyncio.create_task(client.generate("abc", ignore_eos=True))
            await asyncio.to_thread(wait_until, lambda: running(cluster) == [1, 1, 1])
            task.cancel()
            await asyncio.to_thread(wait_until, cluster.is_idle, 10)
            return task.cancelled()

    assert asyncio.run(cancel())


@pytest.mark.parametrize("closed", ["stream", "client"])
def test_closing_from_another_thread_cancels_and_tells_the_reader(cluster, client, closed):
    stream = client.stream("abc", ignore_eos=True)
    next(stream)
    threading.Timer(0.2, (stream if closed == "stream" else client).close).start()
    with pytest.raises(ForedraftError, match="closed"):
        stream.result()
    wait_until(cluster.is_idle, 10)


def test_closing_from_another_task_cancels_and_tells_the_reader(cluster):
    async def close():
        async with AsyncClient(cluster.address) as client:
            stream = client.stream("abc", ignore_eos=True)
            await anext(stream)
            reader = asyncio.create_task(stream.result())
            await asyncio.sleep(0.1)
            await stream.close()
            await reader

    with pytest.raises(ForedraftError, match="closed"):
        asyncio.run(close())
    wait_until(cluster.is_idle, 10)
