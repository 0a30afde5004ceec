"""Takes vLLM's spellings of our flags, and says what to do about its others.

docs/coming-from-vllm.md has the same tables.
"""

from collections import deque
from typing import Any

from typer.core import TyperCommand, TyperOption

RENAMED = {
    **dict.fromkeys(("--tensor-parallel-size", "-tp"), "--tp"),
    **dict.fromkeys(("--data-parallel-size", "-dp"), "--verifiers"),
    **dict.fromkeys(("--api-server-count", "-asc"), "--routers"),
    "--served-model-name": "--served-name",
    "--max-num-batched-tokens": "--step-tokens",
    "--ssl-certfile": "--tls-cert",
    "--ssl-keyfile": "--tls-key",
    "--spec-model": "--draft",
}
_RENAMED_VALUES = {("--generation-config", "vllm"): "none", ("--kv-cache-dtype", "auto"): "bfloat16"}
# Flags with vLLM's own names. Beside one, --port probably means the HTTP port, as it does there.
_SHARED_NAMES = {"--api-key", "--max-model-len", "--max-num-seqs", "--chat-template"}
# vLLM takes several values after one of these.
_LISTS = ("--served-name", "--api-key")

_REPLACED = {
    ("--model",): "give MODEL as the first argument",
    ("--speculative-config", "-sc"): "use --draft MODEL. Lookup, which vLLM calls ngram, is on by default",
    ("--lora-modules",): "use --lora NAME=PATH, once for each adapter",
    ("--enable-lora",): "use --max-loras N. It is not needed with --lora or --lora-dir",
    ("--otlp-traces-endpoint",): "set OTEL_EXPORTER_OTLP_ENDPOINT",
    ("--download-dir",): "set HF_HUB_CACHE",
    ("--hf-token",): "set HF_TOKEN",
}
_NOT_NEEDED = {
    ("--gpu-memory-utilization", "--kv-cache-memory-bytes"): (
        "the KV cache takes most of a GPU's free memory, unless --kv-cache-tokens gives its size"
    ),
    ("--dtype",): "models run in bfloat16",
    ("--quantization", "-q"): "it is read from the checkpoint, and --weights int8 quantises at load time",
    ("--enable-prefix-caching", "--enable-chunked-prefill"): "it is built in",
    ("--max-cpu-loras",): "a verifier reads an adapter's files again when it needs them",
    ("--lora-dtype",): "adapters run in bfloat16",
    ("--block-size",): "a block holds 16 tokens",
    ("--swap-space",): "a preempted sequence is computed again",
    ("--enable-auto-tool-choice", "--tool-call-parser", "--reasoning-parser"): (
        "the formats follow from the chat template"
    ),
    ("--spec-method", "--spec-tokens"): (
        "the kind of drafter is read from its checkpoint, and the draft length is chosen at every step"
    ),
    ("--trust-remote-code",): "a model's own code is never run",
    ("--distributed-executor-backend",): "ranks run on a private Ray, or on the one at --ray",
    ("--seed",): "each request has its own seed",
    ("--enable-prompt-tokens-details", "--enable-request-id-headers"): "every answer has them",
    (
        *("--enable-log-requests", "--disable-log-requests", "--disable-log-stats"),
        *("--uvicorn-log-level", "--disable-uvicorn-access-log"),
    ): "each request is logged, without its text",
}
_NOT_SUPPORTED = (
    *(
        "--pipeline-parallel-size",
        "-pp",
        "--enable-expert-parallel",
        "--enforce-eager",
        "--compilation-config",
    ),
    *("--no-enable-prefix-caching", "--no-enable-chunked-prefill", "--cpu-offload-gb", "--load-format"),
    *("--tokenizer", "--tokenizer-mode", "--hf-overrides", "--limit-mm-per-prompt", "--runner"),
    *("--default-chat-template-kwargs", "--override-generation-config", "--root-path", "--config"),
    *("--async-scheduling", "--fully-sharded-loras"),
)
REFUSED = {
    **{flag: f"instead, {advice}" for flags, advice in _REPLACED.items() for flag in flags},
    **{flag: f"not needed, because {why}" for flags, why in _NOT_NEEDED.items() for flag in flags},
    **dict.fromkeys(_NOT_SUPPORTED, "not supported"),
}
_PORT = "instead, use --http-port. Here --port is for gRPC, and if you mean that, give both"


class VllmSpellings(TyperCommand):
    """Reports all that is wrong with a line of vLLM's at once."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [one for one in self.get_params(ctx) if isinstance(one, TyperOption)]
        takes_value = {flag: not one.is_flag for one in options for flag in (*one.opts, *one.secondary_opts)}
        words, ours, seen, problems = deque(args), list[str](), set[str](), dict[str, str]()
        has_model = from_vllm = False

        def value_follows() -> bool:
            return bool(words) and not words[0].startswith("-")

        while words and words[0] != "--":
            if value_follows():
                has_model = True
                ours.append(words.popleft())
                continue
            given, equals, value = words.popleft().partition("=")
            spelled = given.replace("_", "-")
            # vLLM sets one key of a JSON flag with a dot.
            spelled = stem if (stem := spelled.partition(".")[0]) in REFUSED else spelled
            flag = spelled if spelled in takes_value else RENAMED.get(spelled, spelled)
            from_vllm |= flag != spelled
            seen.add(flag)
            if flag not in takes_value and (flag in REFUSED or flag != spelled):
                problems[spelled] = REFUSED.get(flag, f"this is {flag}, which belongs to another command")
                while value_follows():
                    words.popleft()
            elif takes_value.get(flag) and (equals or words):
                value = value if equals else words.popleft()
                ours.append(f"{flag}={_RENAMED_VALUES.get((flag, value), value)}")
                # Before MODEL, the next word may be MODEL.
                while flag in _LISTS and has_model and value_follows():
                    ours.append(f"{flag}={words.popleft()}")
            else:
                ours.append(f"{flag}{equals}{value}")
        has_api = "--api-key" in takes_value
        if (
            has_api
            and (from_vllm or problems or seen & _SHARED_NAMES)
            and "--port" in seen
            and "--http-port" not in seen
        ):
            problems["--port"] = _PORT
        if problems:
            lines = "".join(f"\n  {flag}: {advice}" for flag, advice in problems.items())
            ctx.fail(f"Change or remove these flags of vLLM's:{lines}")
        return super().parse_args(ctx, [*ours, *words])
