"""A user's program, for an environment with only the client. It kills the router in mid-answer, twice."""

import asyncio
import dataclasses
import json
import os
import signal
import sys

import foredraft

address, settings = sys.argv[1], json.loads(sys.argv[2])


def kill_router(client):
    (router,) = (member for member in client.status().members if member.role == "router")
    os.kill(router.pid, signal.SIGKILL)


def read(client):
    with client.stream("abc", **settings) as stream:
        first = next(stream)
        kill_router(client)
        return [first, *stream], stream.result()


async def read_async(client):
    async with foredraft.AsyncClient(address, timeout=120) as ours, ours.stream("abc", **settings) as stream:
        first = await anext(stream)
        kill_router(client)
        return [first] + [chunk async for chunk in stream], await stream.result()


with foredraft.Client(address, timeout=120) as client:
    report = {
        "info": dataclasses.asdict(client.model_info()),
        "answers": [
            {"seed": answer.seed, "token_ids": [token for chunk in chunks for token in chunk.token_ids]}
            for chunks, answer in (read(client), asyncio.run(read_async(client)))
        ],
    }
    try:
        client.generate([{"role": "user", "content": "Hi"}], top_p=2)
    except foredraft.InvalidRequestError as error:
        report["field"] = error.field
print(json.dumps(report))
