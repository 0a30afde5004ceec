"""Fetches a role's models. Their configs and tokenizers are checked before any weights download."""

from dataclasses import dataclass
from pathlib import Path

from foredraft.errors import SetupError
from foredraft_common.model_files import check_same_tokenizer, locate
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import HiddenStateSpec, drafter_kind, read_hidden_state_spec
from foredraft_engine.kv_budget import KvBudget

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
    # The draft model, if it is to be run.
    draft: Path | None = None
    hidden_states: HiddenStateSpec | None = None


@dataclass(frozen=True)
class DrafterFiles:
    draft: Path
    # Set for a drafter that reads hidden states. Of its weights there are only the embedding and the head.
    target: Path | None = None


def fetch_for_verifier(
    model: Named, draft: Named | None, tp: int, budget: KvBudget | None, *, runs_draft: bool
) -> VerifierFiles:
    """Of a draft model that runs elsewhere, only one that reads hidden states matters."""
    folder = model.small_files()
    config = ModelConfig.read(folder)
    config.check_ranks(tp)
    hidden_states = read_hidden_state_spec(draft.small_files(), config) if draft else None
    if budget:
        budget.check(config, hidden_states=hidden_states is not None)
    if not draft or not (hidden_states or runs_draft):
        return VerifierFiles(model.with_weights())
    if not hidden_states:
        ModelConfig.read(draft.small_files())
        check_same_tokenizer(folder, draft.small_files())
    draft_folder = draft.with_weights()
    # Read again, since a branch may have moved meanwhile.
    hidden_states = read_hidden_state_spec(draft_folder, config)
    return VerifierFiles(model.with_weights(), draft_folder if runs_draft else None, hidden_states)


def fetch_for_drafter(draft: Named, target: Named | None) -> DrafterFiles:
    folder = draft.small_files()
    if drafter_kind(folder) is None:
        ModelConfig.read(folder)
        return DrafterFiles(draft.with_weights())
    if target is None:
        raise SetupError(
            f"{draft.name} reads the served model's hidden states: name that model with --target, or with "
            "Helm set draftModel.kind to auto"
        )
    read_hidden_state_spec(folder, ModelConfig.read(target.small_files()))
    return DrafterFiles(draft.with_weights(), target.with_weights(*_EMBEDDING_AND_HEAD))
