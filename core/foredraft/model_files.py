"""Finds a model's files, and reads what every role needs from them. Internal."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from foredraft.errors import SetupError

_TEXT_FILES = ["*.json", "*.jinja"]


def locate(model: str, *, weights: bool, revision: str | None = None) -> Path:
    """Returns the folder of a model given by folder or Hugging Face name, downloading if needed."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise SetupError(f"{model!r} is a folder, and only a model on Hugging Face has revisions")
        return folder
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise SetupError(f"unknown model {model!r}: there is no such folder", reason="MODEL_NOT_FOUND")

    # Imported late, because a folder needs none of it.
    from huggingface_hub import snapshot_download

    patterns = [*_TEXT_FILES, "model*.safetensors"] if weights else _TEXT_FILES
    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])
        )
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
