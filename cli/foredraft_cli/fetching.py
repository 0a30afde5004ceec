"""Fetches a role's models. Their configs and tokenizers are checked before any weights download."""

import logging
from dataclasses import dataclass
from pathlib import Path

from foredraft.errors import SetupError
from foredraft_common.model_files import check_same_tokenizer, locate
from foredraft_engine.assistant_config import is_assistant
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import (
    HiddenStateSpec,
    drafter_kind,
    final_hidden_states,
    read_hidden_state_spec,
)
from foredraft_engine.kv_budget import KvBudget
from foredraft_engine.mtp_config import MTP_PREFIX, holds_mtp_head, may_hold_mtp_head
from foredraft_engine.tying import list_tensors

_log = logging.getLogger(__name__)
DRAFT_DEVICE_UNUSED = (
    "--draft-device needs --draft or an MTP head. An assistant runs on the served model's device"
)
_EMBEDDING_AND_HEAD = ("model.embed_tokens.", "lm_head.")


@dataclass(frozen=True)
class Named:
    """A folder, or a model on Hugging Face."""

    name: str
    revision: str | None

    def small_files(self) -> Path:
        return locate(self.name, weights=False, revision=self.revision)

    def with_weights(self, *only: str) -> Path:
        return locate(self.name, weights=True, revision=self.revision, tensors=only)


@dataclass(frozen=True)
class VerifierFiles:
    target: Path
    # The draft model, if it is to be run. It is the target itself for that model's own MTP head.
    draft: Path | None = None
    hidden_states: HiddenStateSpec | None = None
    # Whether these are for an MTP head that nobody asked for.
    by_default: bool = False

    @property
    def has_assistant(self) -> bool:
        return bool(self.hidden_states and self.hidden_states.assistant_weights)


@dataclass(frozen=True)
class DrafterFiles:
    # None for an assistant, which runs inside the verifiers.
    draft: Path | None
    # Set for a drafter that reads hidden states. Of its weights there are only the embedding and the head.
    target: Path | None = None


def fetch_mtp_head(model: Named) -> Path | None:
    """If the model has one, returns its folder, with the weights that the head needs."""
    folder = model.small_files()
    config = ModelConfig.read(folder)
    if not may_hold_mtp_head(config):
        return None
    # Without an index, only the weights themselves tell.
    if not holds_mtp_head(folder if list_tensors(folder) else model.with_weights(), config):
        return None
    return model.with_weights(MTP_PREFIX, *_EMBEDDING_AND_HEAD)


def _is_same(one: Named, other: Named) -> bool:
    return one.small_files().resolve() == other.small_files().resolve()


def fetch_for_verifier(
    model: Named,
    draft: Named | None,
    tp: int,
    budget: KvBudget | None,
    *,
    runs_draft: bool,
    mtp: bool = True,
) -> VerifierFiles:
    """Of a draft model that runs elsewhere, only one that reads hidden states matters.

    Without a `draft`, or if that is the model itself, `mtp` takes the model's own head if it has one.
    """
    folder = model.small_files()
    config = ModelConfig.read(folder)
    config.check_ranks(tp)
    hidden_states = read_hidden_state_spec(draft.small_files(), config) if draft else None
    if budget:
        budget.check(config, hidden_states=hidden_states is not None)
    if mtp and (not draft or _is_same(draft, model)) and fetch_mtp_head(model):
        if budget and not draft:
            _log.warning("the MTP head is left out: --kv-budget evicts the hidden states that it reads")
            return VerifierFiles(model.with_weights())
        if budget:
            budget.check(config, hidden_states=True)
        folder = model.with_weights()
        return VerifierFiles(folder, folder if runs_draft else None, final_hidden_states(config), not draft)
    if not draft or not (hidden_states or runs_draft):
        return VerifierFiles(model.with_weights())
    if not hidden_states:
        ModelConfig.read(draft.small_files())
        check_same_tokenizer(folder, draft.small_files())
    elif hidden_states.assistant_weights:
        if tp > 1:
            raise SetupError(
                f"Gemma 4's assistant reads the served model's KV cache, which --tp {tp} spreads over other "
                "processes: use --tp 1, or another draft model"
            )
        runs_draft = True
    draft_folder = draft.with_weights()
    # Read again, since a branch may have moved meanwhile.
    hidden_states = read_hidden_state_spec(draft_folder, config)
    return VerifierFiles(model.with_weights(), draft_folder if runs_draft else None, hidden_states)


def fetch_for_drafter(draft: Named, target: Named | None, *, mtp: bool = True) -> DrafterFiles:
    """With `mtp`, a model that is its own target, or has none, stands for its head if it has one."""
    folder = draft.small_files()
    if not is_assistant(folder) and drafter_kind(folder) is None:
        ModelConfig.read(folder)
        if mtp and (not target or _is_same(draft, target)) and (head := fetch_mtp_head(draft)):
            return DrafterFiles(head, head)
        return DrafterFiles(draft.with_weights())
    if target is None:
        raise SetupError(
            f"{draft.name} runs inside the verifier: pass it to that with --draft"
            if is_assistant(folder)
            else f"{draft.name} reads the served model's hidden states: name that model with --target, or "
            "with Helm leave draftModel.restartsVerifiers on"
        )
    read_hidden_state_spec(folder, ModelConfig.read(target.small_files()))
    if is_assistant(folder):
        return DrafterFiles(None, target.small_files())
    return DrafterFiles(draft.with_weights(), target.with_weights(*_EMBEDDING_AND_HEAD))
