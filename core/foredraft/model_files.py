"""Finds a model's files, and reads what every role needs from them. Internal."""

import hashlib
import json
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from foredraft.errors import InvalidRequestError, SetupError
from foredraft.rules import SamplingRules

_TEXT_FILES = ["*.json", "*.jinja"]
TORCH_WEIGHTS = "pytorch_model.bin"
_SAMPLING_SETTINGS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def locate(model: str, *, weights: bool, revision: str | None = None, tensors: Sequence[str] = ()) -> Path:
    """Returns the folder of a model given by folder or Hugging Face name, downloading if needed.

    With `tensors`, the only weights fetched are the shards in which a name starts with one of those.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise SetupError(f"{model!r} is a folder, and only a model on Hugging Face has revisions")
        return folder
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise SetupError(f"unknown model {model!r}: there is no such folder", reason="MODEL_NOT_FOUND")

    if not weights:
        return _download(model, revision, _TEXT_FILES)
    folder = _download(model, revision, _TEXT_FILES if tensors else [*_TEXT_FILES, "model*.safetensors"])
    # A snapshot's folder is named after its commit, so the rest comes from the same one.
    if tensors:
        shards = read_weight_map(folder)
        wanted = {file for name, file in shards.items() if name.startswith(tuple(tensors))}
        _download(model, folder.name, [*_TEXT_FILES, *(sorted(wanted) if shards else ["model.safetensors"])])
    if needs_torch_weights(folder):
        _download(model, folder.name, [TORCH_WEIGHTS])
    return folder


def read_weight_map(folder: Path) -> dict[str, str]:
    """Returns the file of each tensor of a sharded checkpoint, and nothing for one that is not sharded."""
    index = folder / "model.safetensors.index.json"
    files = read_json(index).get("weight_map", {}) if index.exists() else {}
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise SetupError(f"cannot read {index}: its weight_map must name a file for each tensor")
    return files


def needs_torch_weights(folder: Path) -> bool:
    """Whether this is an EAGLE-3 drafter without safetensors. No other model is read from torch's format."""
    if any(folder.glob("model*.safetensors*")) or not (folder / "config.json").exists():
        return False
    raw = read_json(folder / "config.json")
    names = f"{raw.get('architectures')} {raw.get('speculators_model_type')}"
    return "draft_vocab_size" in raw or "eagle3" in names.lower()


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    # Imported late, because a folder needs none of it.
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    def snapshot(at: str | None) -> Path:
        return Path(snapshot_download(model, revision=at, allow_patterns=patterns, ignore_patterns=["*/*"]))

    try:
        try:
            return snapshot(revision)
        except LocalEntryNotFoundError as error:
            cause = error.__cause__
            if not isinstance(cause, HfHubHTTPError) or cause.response.status_code != HTTPStatus.NOT_FOUND:
                raise
        # A mirror may name a commit that it does not hold. Its files tell which one it does.
        return snapshot(Path(hf_hub_download(model, "config.json", revision=revision)).parent.name)
    except Exception as error:  # The hub raises its own, its HTTP client's and built-in errors.
        raise _explain(model, revision, error) from error


def _explain(model: str, revision: str | None, error: Exception) -> SetupError:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    if isinstance(error, GatedRepoError):
        return SetupError(
            f"the model {model!r} is gated: accept its terms on Hugging Face, and set HF_TOKEN to a token of "
            "that account",
            reason="MODEL_GATED",
        )
    if isinstance(error, RevisionNotFoundError):
        return SetupError(f"the model {model!r} has no revision {revision!r}", reason="MODEL_NOT_FOUND")
    hint = ". A private model needs HF_TOKEN" if isinstance(error, RepositoryNotFoundError) else ""
    cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
    return SetupError(
        f"unknown model {model!r}: it is no folder, and Hugging Face did not supply it ({cause}){hint}",
        reason="MODEL_NOT_FOUND",
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"cannot read {path}: it holds no JSON object")
    return content


def read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises plain Exception.
        raise SetupError(f"cannot read {path}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if (
        getattr(tokenizer.model, "byte_fallback", False)
        and (file := folder / "tokenizer_config.json").exists()
    ):
        _place_spaces_as_transformers(tokenizer, read_json(file))
    return tokenizer


def _place_spaces_as_transformers(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """For Llama 2 and Mistral, transformers lets the settings overrule the file on where a space is added."""
    if settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
        scheme = (
            "never"
            if settings.get("add_prefix_space") is False
            else "always"
            if settings.get("legacy")
            else "first"
        )
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def read_vocabulary(folder: Path) -> dict[str, int]:
    """Returns the tokenizer's token-to-id map, added tokens included."""
    vocabulary: dict[str, int] = read_tokenizer(folder).get_vocab(with_added_tokens=True)
    return vocabulary


def tokenizer_hash(folder: Path) -> str:
    """Equal for two models exactly when they give every token the same id."""
    return hashlib.sha256(json.dumps(read_vocabulary(folder), sort_keys=True).encode()).hexdigest()


def check_same_tokenizer(target: Path, draft: Path) -> None:
    ours, theirs = read_vocabulary(target), read_vocabulary(draft)
    if differing := ours.items() ^ theirs.items():
        token, _ = min(differing, key=lambda item: (item[1], item[0]))
        raise SetupError(
            f"the draft model's tokenizer differs from the served model's: token {token!r} has id "
            f"{theirs.get(token)} in the draft model and {ours.get(token)} in the served model",
            reason="TOKENIZER_MISMATCH",
        )


def read_eos_token_ids(folder: Path) -> frozenset[int]:
    """Returns every end-of-sequence id that the model's or the tokenizer's settings name."""

    def setting(file: str, key: str) -> Any:
        return read_json(folder / file).get(key) if (folder / file).exists() else None

    ids: list[int | None] = []
    for file in ("config.json", "generation_config.json"):
        value = setting(file, "eos_token_id")
        ids += value if isinstance(value, list) else [value]
    if token := setting("tokenizer_config.json", "eos_token"):
        ids.append(read_vocabulary(folder).get(token["content"] if isinstance(token, dict) else token))
    return frozenset(token_id for token_id in ids if token_id is not None)


def read_sampling_defaults(folder: Path) -> dict[str, float | int]:
    """Returns the sampling settings that generation_config.json itself sets, as a request would give them."""
    path = folder / "generation_config.json"
    given = read_json(path) if path.exists() else {}
    defaults: dict[str, Any] = {}
    for name in _SAMPLING_SETTINGS:
        if (value := given.get(name)) is None:
            continue
        if type(value) not in (int, float) or (name == "top_k" and value % 1):
            wanted = "an integer" if name == "top_k" else "a number"
            raise SetupError(f"{name} in {path} must be {wanted}, got {value!r}")
        defaults[name] = int(value) if name == "top_k" else float(value)
    if defaults.get("top_k") == -1:
        # vLLM's spelling of "keep all".
        defaults["top_k"] = 0
    if given.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingRules(**defaults)
    except InvalidRequestError as error:
        raise SetupError(f"cannot use {path}: {error}. Pass --generation-config none to ignore it") from error
    return defaults
