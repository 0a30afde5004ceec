"""Which of a target's hidden states a drafter reads. It needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from foredraft_common.model_files import read_json
from foredraft_engine.assistant_config import is_assistant, read_assistant_config
from foredraft_engine.config import ModelConfig
from foredraft_engine.drafter_config import CaptureNorm, Kind, read_drafter_config, recognise

_BFLOAT16_BYTES = 2


@dataclass(frozen=True)
class HiddenStateSpec:
    """How a token's captured layers become one vector, its hidden state.

    Attributes:
        layers: The layers whose input, the residual stream, is captured. The number of layers stands for
            the output of the last one, and one more for that of the final norm.
        folder: The checkpoint whose `fc` fuses the captured layers. Without one they are concatenated.
        norm: Whether an RMS norm comes first, over all captured layers together or over each.
        assistant_weights: Those of an assistant, which loads after the target, onto its device. It reads only
            the last step's hidden states, so blocks then hold none.
    """

    layers: tuple[int, ...]
    width: int
    folder: str | None = None
    norm: CaptureNorm = "none"
    epsilon: float = 1e-6
    assistant_weights: int = 0

    @property
    def bytes_per_token(self) -> int:
        """In a block."""
        return 0 if self.assistant_weights else self.width * _BFLOAT16_BYTES


def final_hidden_states(target: ModelConfig, assistant_weights: int = 0) -> HiddenStateSpec:
    """What MTP heads read."""
    return HiddenStateSpec((target.layers + 1,), target.hidden_size, assistant_weights=assistant_weights)


def drafter_kind(folder: Path) -> Kind | None:
    """None stands for an ordinary model, or an assistant."""
    return recognise(read_json(folder / "config.json"), str(folder))


def read_hidden_state_spec(folder: Path, target: ModelConfig) -> HiddenStateSpec | None:
    """What the drafter in `folder` needs of its target. An ordinary model needs nothing.

    It refuses a drafter whose config shows another target, or an option that is not implemented.
    """
    if is_assistant(folder):
        return final_hidden_states(target, read_assistant_config(folder, target).weight_count)
    config = read_drafter_config(folder, target)
    if config is None:
        return None
    return HiddenStateSpec(
        config.captured_layers,
        config.hidden_size,
        str(folder.resolve()),
        config.capture_norm,
        config.norm_epsilon,
    )
