"""How much sooner a second question on a long document gets its first token, from each tier.

It takes a text file with enough tokens, and needs redis-server on PATH and 12 GB of memory.
"""

import argparse
import itertools
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx

from foredraft import Client, Options

FOREDRAFT = (sys.executable, "-m", "foredraft_cli")
FIRST, SECOND = "What is this text about? Be brief.", "Summarise its first part in five sentences."
ANSWER_TOKENS = 96
# The first verifier's room beyond the document. A request that asks for more has to go to another.
SPARE_TOKENS = 512


@dataclass(frozen=True)
class Measured:
    first_token_seconds: float
    tokens: list[int]
    accepted: int


def start(stack: ExitStack, *command: str) -> subprocess.Popen[str]:
    child = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(child.kill)
    return child


def role(stack: ExitStack, *arguments: str) -> str:
    child = start(stack, *FOREDRAFT, *arguments, "--port=0", "--http-port=0")
    assert child.stdout
    return child.stdout.readline().split()[2]


def ask(router: str, text: str, salt: str = "", max_tokens: int = ANSWER_TOKENS) -> Measured:
    with Client(router) as client:
        members = client.status().members
        messages, started = [{"role": "user", "content": text}], time.perf_counter()
        settings = Options(temperature=0, max_tokens=max_tokens, cache_salt=salt)
        with client.stream(messages, **settings) as stream:
            first, seconds = next(stream), time.perf_counter() - started
            marked = (
                (token, at < chunk.accepted)
                for chunk in itertools.chain([first], stream)
                for at, token in enumerate(chunk.token_ids)
            )
            tokens, accepted = zip(*itertools.islice(marked, ANSWER_TOKENS), strict=True)
    # So that no measurement shares the cores with the copying of an earlier one's blocks.
    for pod in members[1:]:
        while "foredraft_redis_backlog_blocks 0.0" not in httpx.get(pod.metrics_url, trust_env=False).text:
            time.sleep(0.2)
    return Measured(seconds, list(tokens), sum(accepted))


def measure(stack: ExitStack, options: argparse.Namespace) -> dict[str, Measured]:
    target, draft, folder = options.target, options.draft, stack.enter_context(tempfile.TemporaryDirectory())
    start(stack, "redis-server", "--port", "0", "--unixsocket", f"{folder}/socket", "--save", "")
    Path(folder, "secret").write_text(secrets.token_hex(32))
    redis = (f"--redis=unix://{folder}/socket", f"--secret-file={folder}/secret")
    fixed = [f"--draft-tokens={options.draft_tokens}"] if options.draft_tokens else []
    drafter = f"--drafter={role(stack, 'drafter', draft, *redis)}"
    room = f"--kv-cache-tokens={options.tokens + SPARE_TOKENS}"
    verifier = f"--verifier={role(stack, 'verifier', target, room, *redis, *fixed)}"
    router = role(stack, "router", target, verifier, drafter)
    document = options.text.read_text()
    with Client(router) as client:
        while (excess := len(client.tokenize(document)) - options.tokens) > 0:
            document = document[:-excess]
    if excess < -16:
        sys.exit(f"{options.text} is {-excess} tokens too short")
    question = f"{document}\n\n{SECOND}"

    results = {"cold": ask(router, question, salt="cold")}
    ask(router, f"{document}\n\n{FIRST}")
    with ExitStack() as fresh:
        other = f"--verifier={role(fresh, 'verifier', target, *fixed)}"
        both = role(fresh, "router", target, verifier, other, drafter)
        results["fresh verifier, from a peer"] = ask(both, question, max_tokens=2 * SPARE_TOKENS)
    with ExitStack() as fresh:
        pods = [
            f"--drafter={role(fresh, 'drafter', draft, *redis)}",
            f"--verifier={role(fresh, 'verifier', target, *redis, *fixed)}",
        ]
        results["fresh verifier and drafter, from Redis"] = ask(
            role(fresh, "router", target, *pods), question
        )
    # By now Redis holds the second question itself.
    subprocess.run([*FOREDRAFT, "switch", "redis", "off", "--address", router], check=True, timeout=60)
    results["same verifier"] = ask(router, question)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-tokens", help="A fixed draft length, so that timing cannot move acceptance.")
    with ExitStack() as stack:
        results = measure(stack, parser.parse_args())
    cold = results["cold"]
    for name, one in results.items():
        seconds = one.first_token_seconds
        print(
            f"{name:40} {seconds:7.2f} s {cold.first_token_seconds / seconds:6.1f}x  "
            f"{one.accepted} of {len(one.tokens)} tokens drafted, "
            f"{'the same' if one.tokens == cold.tokens else 'DIFFERENT'} text"
        )


if __name__ == "__main__":
    main()
