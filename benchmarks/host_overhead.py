"""Measures the host's cost of a token, on a model so small that it costs next to nothing itself.

Usage: host_overhead.py [--streams 1 16 64 256] [--drafters none perfect useless] [--peer URL PID]
It starts its own clusters on loopback. `--save FOLDER` only writes the model, for a peer to serve.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import string
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import uvloop
from local_cluster import running

from foredraft import Client
from foredraft_cli.display import print_table

HEADINGS = ("SERVER", "SPECULATION", "STREAMS", "TOKENS/s", "OVER OFF", "CPU µs A TOKEN")
ANSWER_TOKENS = 256


def save_model(folder: Path, seed: int) -> Path:
    """One layer of width 64, and 512 tokens. Models of different seeds share a tokenizer."""
    import tokenizers
    import torch
    import transformers

    letters = random.Random(0)
    words = ("".join(letters.choices(string.ascii_lowercase, k=letters.randint(2, 7))) for _ in range(3000))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([" ".join(words)], 512, special_tokens=["<|end|>"], show_progress=False)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, eos_token="<|end|>")
    wrapped.chat_template = "{% for one in messages %}{{ one.content }}\n{% endfor %}"
    wrapped.save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=512,
        max_position_embeddings=4096,
        bos_token_id=None,
        eos_token_id=0,
        initializer_range=0.3,
        **sizes,
    )
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


async def ask(url: str, body: dict[str, Any]) -> int:
    """Returns an answer's tokens. It uses a bare socket, so that the client takes little of the cores."""
    address, content = urlsplit(url), json.dumps(body).encode()
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = (
        "POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-type: application/json"
    )
    writer.write(f"{head}\r\ncontent-length: {len(content)}\r\n\r\n".encode() + content)
    answer = await reader.read()
    writer.close()
    if not (found := re.search(rb'"completion_tokens": ?([0-9]+)', answer[-2000:])):
        raise SystemExit(f"a request failed: {answer[-500:]!r}")
    return int(found[1])


async def load(url: str, streams: int, seconds: float, more: dict[str, Any]) -> int:
    """Each stream asks again until the time is over. Every prompt is new."""
    end = time.monotonic() + seconds

    async def keep_asking() -> int:
        tokens = 0
        while time.monotonic() < end:
            prompt = "".join(random.choices(string.ascii_lowercase + "    ", k=60))
            body = {
                "messages": [{"role": "user", "content": prompt}],
                "max_tokens": ANSWER_TOKENS,
                "temperature": 0,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            tokens += await ask(url, body | more)
        return tokens

    async with asyncio.timeout(seconds + 300):
        return sum(await asyncio.gather(*(keep_asking() for _ in range(streams))))


def measure(
    url: str,
    processes: dict[str, psutil.Process],
    streams: int,
    seconds: float,
    rounds: int,
    modes: dict[str, dict[str, Any]],
) -> list[tuple[str, ...]]:
    """The modes take turns, after a round that warms up. Returns a row of medians for each."""

    def read() -> list[float]:
        return [time.monotonic(), *(sum(one.cpu_times()[:2]) for one in processes.values())]

    runs: dict[str, list[list[float]]] = {mode: [] for mode in modes}
    for _ in range(1 + rounds):
        for mode, more in modes.items():
            before = read()
            tokens = uvloop.run(load(url, streams, seconds, more))
            runs[mode].append([(now - then) / tokens for now, then in zip(read(), before, strict=True)])
    rows: list[tuple[str, ...]] = []
    for mode, figures in runs.items():
        wall, *cpu = map(statistics.median, zip(*figures[1:], strict=True))
        shares = ", ".join(f"{name} {1e6 * one:.0f}" for name, one in zip(processes, cpu, strict=True))
        # Of all rounds together, so that rare retries of drafting count too.
        gain = sum(one[0] for one in runs["off"][1:]) / sum(one[0] for one in figures[1:])
        rows.append((mode, str(streams), f"{1 / wall:,.0f}", f"{gain:.2f}x", shares))
    return rows


def main(
    streams: list[int],
    drafters: list[str],
    seconds: float,
    rounds: int,
    peer: list[str] | None,
    save: Path | None,
) -> None:
    if save:
        save_model(save, 0)
        return
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch, "model"), 0)
        drafts = {"none": None, "perfect": model, "useless": save_model(Path(scratch, "useless"), 1)}
        for drafter in drafters:
            flags = ["--port=0", "--http-port=0", "--max-num-seqs=256", "--step-tokens=1024", "--threads=1"]
            flags += [f"--draft={drafts[drafter]}"] if drafts[drafter] else []
            with running(
                "serve", str(model), *flags, ready=r"on (\S+ \(gRPC\) and \S+)", seconds=300
            ) as found:
                with Client(found.split()[0]) as client:
                    processes = {one.role: psutil.Process(one.pid) for one in client.status().members}
                modes: dict[str, dict[str, Any]] = {"off": {"speculation": "off"}, "default": {}}
                for count in streams:
                    measured = measure(found.split()[-1], processes, count, seconds, rounds, modes)
                    rows += [(f"Foredraft, drafter: {drafter}", *row) for row in measured]
    if peer:
        api = psutil.Process(int(peer[1]))
        # Of a server's descendants, the one that has worked most runs the model.
        engine = max(api.children(recursive=True), key=lambda one: sum(one.cpu_times()[:2]))
        for count in streams:
            measured = measure(peer[0], {"API": api, "engine": engine}, count, seconds, rounds, {"off": {}})
            rows += [("Peer", *row) for row in measured]
    print_table([HEADINGS, *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16, 64, 256])
    kinds = ["none", "perfect", "useless"]
    parser.add_argument("--drafters", nargs="*", choices=kinds, default=kinds)
    parser.add_argument("--seconds", type=float, default=1, help="for each run")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peer", nargs=2, metavar=("URL", "PID"), help="another server of the same model")
    parser.add_argument("--save", type=Path, metavar="FOLDER")
    main(**vars(parser.parse_args()))
