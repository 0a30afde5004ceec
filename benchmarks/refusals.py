"""Times how fast a running router on this machine refuses input past its limits, and watches its memory.

A time runs from the last byte sent to the answer. Exits with 1 if a median is above 100 ms, or if the
memory grows by more than the largest input after the first round.
Usage: refusals.py [--address HOST:PORT] [--http-port 8000]
"""

import argparse
import http.client
import json
import statistics
import sys
import time

import grpc
import psutil

from foredraft import Client
from foredraft_cli.display import print_table
from foredraft_proto.v1 import generation_pb2

ROUNDS = 5
TARGET_SECONDS = 0.1
USER = {"role": "user", "content": "Hello"}
BODIES = {
    "a body of 20 MB": {"messages": [USER], "metadata": "x" * 20_000_000},
    "a message of 15 MB": {"messages": [USER | {"content": "word " * 3_000_000}]},
    "15 MB in 1,000 messages": {"messages": [USER | {"content": "word " * 3000}] * 1000},
    "4 MB, beyond the context": {"messages": [USER | {"content": "word " * 790_000}]},
    "10,001 messages": {"messages": [USER] * 10_001},
    "3,000,000 brackets": {"messages": [USER], "metadata": [[]] * 3_000_000},
    "3,000,000 commas": {"messages": [USER], "metadata": [0] * 3_000_000},
    "65 levels": {"messages": [USER], "metadata": json.loads("[" * 64 + "]" * 64)},
    "30,000 members": {"messages": [USER], "logit_bias": dict.fromkeys(range(30_000))},
    "a schema of 1 MB": {
        "messages": [USER],
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "x" * 1_000_000}}},
    },
    "100,000 stop strings": {"messages": [USER], "stop": ["x"] * 100_000},
    "n of 65": {"messages": [USER], "n": 65},
}
MESSAGES = {
    "gRPC: a text of 15 MB": generation_pb2.GenerateRequest(text="word " * 3_000_000),
    "gRPC: 5,000,000 token ids": generation_pb2.GenerateRequest(
        token_ids=generation_pb2.TokenIds(ids=[1000] * 5_000_000)
    ),
}


def post(host: str, port: int, body: bytes) -> float:
    connection = http.client.HTTPConnection(host, port, timeout=30)
    connection.request("POST", "/v1/chat/completions", body)
    sent = time.perf_counter()
    response = connection.getresponse()
    seconds = time.perf_counter() - sent
    assert response.status == 400, response.read()
    connection.close()
    return seconds


def call(channel: grpc.Channel, message: bytes) -> float:
    """gRPC does not tell when the last byte left, so this includes the upload."""
    method = generation_pb2.DESCRIPTOR.services_by_name["GenerationService"].methods_by_name["Generate"]
    send: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
        f"/{method.containing_service.full_name}/{method.name}"
    )
    started = time.perf_counter()
    try:
        send(message, timeout=30)
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error
        return time.perf_counter() - started
    raise AssertionError("it was not refused")


def main(address: str, http_port: int) -> None:
    with Client(address) as client:
        router = psutil.Process(next(one.pid for one in client.status().members if one.role == "router"))
    bodies = {name: json.dumps(body).encode() for name, body in BODIES.items()}
    times: dict[str, list[float]] = {name: [] for name in BODIES | MESSAGES}
    memory = [router.memory_info().rss]
    with grpc.insecure_channel(address) as channel:
        for _ in range(ROUNDS):
            for name, body in bodies.items():
                times[name].append(post(address.rpartition(":")[0], http_port, body))
            for name, message in MESSAGES.items():
                times[name].append(call(channel, message.SerializeToString()))
            memory.append(router.memory_info().rss)
    rows = [
        (name, f"{1000 * statistics.median(one):.0f}", f"{1000 * max(one):.0f}")
        for name, one in times.items()
    ]
    print_table([("", "MEDIAN ms", "LONGEST ms"), *rows])
    print("The router's MB, before and after each round:", *(size // 10**6 for size in memory))
    grown = memory[-1] - memory[1] > max(map(len, bodies.values()))
    sys.exit(max(map(statistics.median, times.values())) > TARGET_SECONDS or grown)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--http-port", type=int, default=8000)
    main(**vars(parser.parse_args()))
