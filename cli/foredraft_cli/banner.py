"""What `serve` prints once it is ready."""

import json
import shlex
import shutil
import sys
from pathlib import Path

from foredraft import AsyncClient, Options
from foredraft_cli.display import describe_speed, show_chunk, tokens_per_second

_SAMPLE = "Write a Python function that merges two sorted lists into one sorted list."
_SAMPLE_TOKENS = 160


async def show_sample(address: str) -> None:
    messages = [{"role": "user", "content": _SAMPLE}]
    colour = sys.stdout.isatty()
    print(f"\n> {_SAMPLE}\n")
    async with AsyncClient(address) as client:
        room = (await client.model_info()).context_length - len(await client.tokenize(messages))
        options = Options(temperature=0, max_tokens=min(_SAMPLE_TOKENS, room), logprobs=0)
        async with client.stream(messages, **options) as stream:
            async for chunk in stream:
                show_chunk(chunk, colour)
            fast = await stream.result()
        print(f"\n\nWith speculation: {describe_speed(fast)}{' (in green)' if colour else ''}")
        print("Without it:       ", end="", flush=True)
        options["speculation"] = "off"
        plain = await client.generate(messages, **options)
    print(f"{plain.usage.completion_tokens} tokens, {tokens_per_second(plain):.1f} tokens/s")
    if fast.timing.decode_s:
        same = "the same" if fast.token_ids == plain.token_ids else "DIFFERENT"
        print(f"Speed-up:         {plain.timing.decode_s / fast.timing.decode_s:.1f}x, with {same} tokens")


def show_usage(model: str, address: str, url: str, routers: int) -> None:
    installed = Path(sys.executable).with_name("foredraft")
    command = (
        "foredraft" if shutil.which("foredraft") or not installed.exists() else shlex.quote(str(installed))
    )
    body = json.dumps({"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 100})
    if routers > 1:
        print(f"\n{routers} routers share the ports. `foredraft status` lists where each has its metrics.")
    print(
        f"\nServing {model} on {address} (gRPC) and {url} (HTTP). Ctrl-C stops it. Try:\n"
        f"  {command} chat --address {address}\n"
        f"  {command} generate 'Why is the sky blue?' --address {address}\n"
        f"  curl {url}/v1/chat/completions -d '{body}'",
        flush=True,
    )
