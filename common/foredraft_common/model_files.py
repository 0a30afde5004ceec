"""Finds a model's files, and reads what every role needs from them."""

import hashlib
import json
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from foredraft.errors import InvalidRequestError, SetupError
from foredraft_common.sampling_params import SamplingParams
from foredraft_common.transformers_link import Call, RefusedError, result_of

_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_TEXT_FILES = ["*.json", _TEMPLATE, f"{_MORE_TEMPLATES}/*.jinja"]
# A pattern's star also matches slashes, and subfolders hold other forms of the model.
_IN_SUBFOLDERS = ["*/*.json", "*/*.safetensors"]
_TOKENIZER_FILES = [
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "tekken.json"),
    *_TEXT_FILES[1:],
]
WEIGHTS = "model.safetensors"
TORCH_WEIGHTS = "pytorch_model.bin"
# How multimodal checkpoints begin the names of their text model, and how text-only ones do.
_TEXT_PREFIXES = (("model.language_model.", "model."), ("language_model.", ""))
_SAMPLING_SETTINGS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def locate(model: str, *, weights: bool, revision: str | None = None, tensors: Sequence[str] = ()) -> Path:
    """Returns the folder of a model given by folder or Hugging Face name, downloading if needed.

    With `tensors`, the only weights fetched are the shards in which a name starts with one of those.
    """
    if folder := find_folder(model):
        if revision:
            raise SetupError(f"{model!r} is a folder, and only a model on Hugging Face has revisions")
        return folder
    if not weights:
        return download(model, revision, _TEXT_FILES)
    folder = download(model, revision, _TEXT_FILES if tensors else [*_TEXT_FILES, "model*.safetensors"])
    # A snapshot's folder is named after its commit, so the rest comes from the same one.
    shards = read_weight_map(folder)
    if tensors:
        wanted = {file for name, file in shards.items() if text_name(name).startswith(tuple(tensors))}
        download(model, folder.name, [*_TEXT_FILES, *(sorted(wanted) if shards else [WEIGHTS])])
    elif missing := sorted(file for file in set(shards.values()) if not (folder / file).exists()):
        # Shards may have any name, such as Qwen's `layers-0.safetensors`.
        download(model, folder.name, missing)
    if needs_torch_weights(folder):
        download(model, folder.name, [TORCH_WEIGHTS])
    return folder


def find_folder(name: str, kind: str = "model") -> Path | None:
    """Returns None for what can only be a Hugging Face name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise SetupError(
            f"unknown {kind} {name!r}: there is no such folder", reason=f"{kind.upper()}_NOT_FOUND"
        )
    return None


def read_weight_map(folder: Path) -> dict[str, str]:
    """Returns the file of each tensor of a sharded checkpoint, and nothing for one that is not sharded."""
    index = folder / "model.safetensors.index.json"
    # transformers prefers the single file too: an index beside it is left from an earlier save.
    sharded = index.exists() and not (folder / WEIGHTS).exists()
    files = read_json(index).get("weight_map", {}) if sharded else {}
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise SetupError(f"cannot read {index}: its weight_map must name a file for each tensor")
    return files


def text_name(tensor: str) -> str:
    """The name that a multimodal checkpoint's tensor has in a text-only one."""
    for prefix, plain in _TEXT_PREFIXES:
        if tensor.startswith(prefix):
            return plain + tensor.removeprefix(prefix)
    return tensor


def multimodal_names(name: str) -> list[str]:
    """The names that `text_name` turns into this one."""
    return [prefix + name.removeprefix(plain) for prefix, plain in _TEXT_PREFIXES if name.startswith(plain)]


def needs_torch_weights(folder: Path) -> bool:
    """Whether this is an EAGLE-3 drafter without safetensors. No other model is read from torch's format."""
    if any(folder.glob("model*.safetensors*")) or not (folder / "config.json").exists():
        return False
    raw = read_json(folder / "config.json")
    names = f"{raw.get('architectures')} {raw.get('speculators_model_type')}"
    return "draft_vocab_size" in raw or "eagle3" in names.lower()


def download(model: str, revision: str | None, patterns: list[str], kind: str = "model") -> Path:
    """Returns the folder of a snapshot. `kind` is `model` or `adapter`."""
    # Imported late, because a folder needs none of it.
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    def snapshot(at: str | None) -> Path:
        return Path(
            snapshot_download(model, revision=at, allow_patterns=patterns, ignore_patterns=_IN_SUBFOLDERS)
        )

    try:
        try:
            return snapshot(revision)
        except LocalEntryNotFoundError as error:
            cause = error.__cause__
            if not isinstance(cause, HfHubHTTPError) or cause.response.status_code != HTTPStatus.NOT_FOUND:
                raise
        # A mirror may name a commit that it does not hold. Its files tell which one it does.
        config = "config.json" if kind == "model" else patterns[0]
        return snapshot(Path(hf_hub_download(model, config, revision=revision)).parent.name)
    except Exception as error:  # The hub raises its own, its HTTP client's and built-in errors.
        raise _explain(model, revision, error, kind) from error


def _explain(model: str, revision: str | None, error: Exception, kind: str) -> SetupError:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    if isinstance(error, GatedRepoError):
        return SetupError(
            f"the {kind} {model!r} is gated: accept its terms on Hugging Face, and set HF_TOKEN to a token "
            "of that account",
            reason=f"{kind.upper()}_GATED",
        )
    not_found = f"{kind.upper()}_NOT_FOUND"
    if isinstance(error, RevisionNotFoundError):
        return SetupError(f"the {kind} {model!r} has no revision {revision!r}", reason=not_found)
    hint = f". A private {kind} needs HF_TOKEN" if isinstance(error, RepositoryNotFoundError) else ""
    cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
    return SetupError(
        f"unknown {kind} {model!r}: it is no folder, and Hugging Face did not supply it ({cause}){hint}",
        reason=not_found,
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"cannot read {path}: it holds no JSON object")
    return content


def _read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _tokenizer_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern) if not path.is_dir())


def _tokenizer_call(folder: Path) -> Call:
    config = _read_optional_json(folder / "config.json")
    try:
        digests = {
            str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
            for path in _tokenizer_files(folder)
        }
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error}") from error
    return Call("tokenizer", {"folder": str(folder.absolute()), "config": config}, [config, digests])


def _generation_call(folder: Path) -> Call:
    """Settings that are not served stay out, so that a fault in them stops nothing."""
    given = _read_optional_json(folder / "generation_config.json")
    values = {
        name: given[name] for name in (*_SAMPLING_SETTINGS, "do_sample", "eos_token_id") if name in given
    }
    return Call("generation_config", values, values)


def _folder_calls(folder: Path | None) -> list[Call]:
    """A role that reads one of a model's files soon reads the others."""
    if folder is None or not (folder / "tokenizer.json").exists():
        return []
    return [_tokenizer_call(folder), _generation_call(folder)]


def complete_config(values: dict[str, Any], source: str, folder: Path | None = None) -> dict[str, Any]:
    """Returns a config.json's values as `AutoConfig` has them, with its defaults and in its spelling."""
    try:
        return dict(result_of(Call("config", values, values), *_folder_calls(folder)))
    except RefusedError as error:
        raise SetupError(f"transformers cannot read {source}: {error}") from error


def _resolve_tokenizer(folder: Path) -> dict[str, Any]:
    # Without this file, transformers may make up a tokenizer that has no vocabulary.
    if not (folder / "tokenizer.json").exists():
        raise SetupError(f"cannot read {folder / 'tokenizer.json'}: there is no such file")
    try:
        return result_of(*_folder_calls(folder))
    except RefusedError as error:
        # Its errors name no file.
        files = [path for path in _tokenizer_files(folder) if path.suffix in (".json", ".jinja")]
        for path in files:
            try:
                text = path.read_text(encoding="utf-8")
                if path.suffix == ".json":
                    json.loads(text)
            except ValueError as cause:
                raise SetupError(f"cannot read {path}: {cause}") from error
        names = ", ".join(str(path.relative_to(folder)) for path in files)
        raise SetupError(f"transformers cannot read the tokenizer in {folder} ({names}): {error}") from error


def _resolve_generation_config(folder: Path) -> dict[str, Any]:
    try:
        return result_of(_generation_call(folder), *_folder_calls(folder)[:1])
    except RefusedError as error:
        raise SetupError(f"transformers cannot read {folder / 'generation_config.json'}: {error}") from error


def read_tokenizer(folder: Path) -> Tokenizer:
    """Returns the one that `AutoTokenizer` builds from the folder's files."""
    resolved = _resolve_tokenizer(folder)
    tokenizer: Tokenizer = Tokenizer.from_str(resolved["spec"])
    tokenizer.encode_special_tokens = resolved["split_special_tokens"]
    return tokenizer


def read_chat_settings(folder: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """Returns the chat templates, such as `default`, and the tokens that they know by name."""
    resolved = _resolve_tokenizer(folder)
    return dict(resolved["templates"]), dict(resolved["named_tokens"])


def template_file(folder: Path, name: str) -> Path:
    """Where to mend a chat template."""
    files = [f"{_MORE_TEMPLATES}/{name}.jinja", *([_TEMPLATE] if name == "default" else [])]
    return folder / next((file for file in files if (folder / file).exists()), "tokenizer_config.json")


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
    ids = [_resolve_tokenizer(folder)["eos_token_id"]]
    # Not `AutoConfig`'s default, which in another vocabulary is an ordinary token.
    config = _read_optional_json(folder / "config.json")
    for file, values in (
        ("config.json", config),
        ("config.json", config.get("text_config") or {}),
        ("generation_config.json", _resolve_generation_config(folder)),
    ):
        value = values.get("eos_token_id")
        ids += value if isinstance(value, list) else [value]
        if not all(one is None or type(one) is int for one in ids):
            raise SetupError(f"eos_token_id in {folder / file} must be one token id or a list, got {value!r}")
    return frozenset(token_id for token_id in ids if token_id is not None)


def read_sampling_defaults(folder: Path) -> dict[str, float | int]:
    """Returns the sampling settings that generation_config.json itself sets, as a request would give them."""
    path = folder / "generation_config.json"
    given = _resolve_generation_config(folder)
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
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise SetupError(f"cannot use {path}: {error}. Pass --generation-config none to ignore it") from error
    return defaults
