"""The calls that make transformers read a model's small files.

`transformers_link` also runs this file as a program, so it imports nothing of Foredraft's.
"""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def _config(values: Json) -> Json:
    from transformers import AutoConfig

    config: Json = AutoConfig.for_model(**values).to_dict()
    return config


def _generation_config(values: Json) -> Json:
    from transformers import GenerationConfig

    config = GenerationConfig.from_dict(values)
    return {name: getattr(config, name, None) for name in values}


def _tokenizer(given: Json) -> Json:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

    values = given["config"]
    config = PreTrainedConfig(**{name: values[name] for name in values.keys() & {"tokenizer_class"}})
    # What is wrong with a config is for its own reader to say.
    with suppress(Exception):
        config = AutoConfig.for_model(**values)
    tokenizer: Any = AutoTokenizer.from_pretrained(
        given["folder"], config=config, trust_remote_code=False, local_files_only=True, mistral_format=False
    )
    backend, templates = tokenizer.backend_tokenizer, tokenizer.chat_template
    backend.no_truncation()
    backend.no_padding()
    spec, rows = backend.to_str(), values.get("vocab_size")
    if isinstance(rows, int) and max(backend.get_added_tokens_decoder(), default=0) >= rows:
        spec = _without_tokens_beyond(rows, spec, Path(given["folder"]))
    return {
        "spec": spec,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "named_tokens": tokenizer.special_tokens_map,
        "eos_token_id": tokenizer.eos_token_id,
        "templates": {"default": templates} if isinstance(templates, str) else templates or {},
    }


def _without_tokens_beyond(rows: int, spec: str, folder: Path) -> str:
    """transformers appends a `pad_token` or the like that the vocabulary lacks. No model can read its id."""
    stored = json.loads((folder / "tokenizer.json").read_bytes()).get("added_tokens", [])
    published, parsed = {token["content"] for token in stored}, json.loads(spec)
    parsed["added_tokens"] = [
        token for token in parsed["added_tokens"] if token["id"] < rows or token["content"] in published
    ]
    return json.dumps(parsed)


_CALLS: dict[str, Callable[[Json], Json]] = {
    "config": _config,
    "generation_config": _generation_config,
    "tokenizer": _tokenizer,
}


def answer(calls: str) -> str:
    """Takes a JSON list of `[name, argument]`. Returns one of objects with a `result` or an `error`."""
    answers: list[Json] = []
    for name, argument in json.loads(calls):
        try:
            answers.append({"result": _CALLS[name](argument)})
        except Exception as error:  # It raises its own, its validators' and built-in errors.
            answers.append({"error": f"{type(error).__name__}: {' '.join(str(error).split())}"})
    return json.dumps(answers, default=str)


if __name__ == "__main__":
    # transformers imports torch if it finds it, which takes longer than all the rest.
    sys.modules["torch"] = None  # type: ignore[assignment]
    with redirect_stdout(sys.stderr):
        reply = answer(sys.stdin.read())
    print(reply)
