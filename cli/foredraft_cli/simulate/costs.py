"""The cost model that stands in for the engine, and its file format."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from foredraft.errors import SetupError

BUILT_IN = Path(__file__).with_name("llama-70b-h100.json")

_Seconds = Annotated[float, Field(ge=0, le=3600)]
_Count = Annotated[int, Field(ge=1, le=2**31 - 1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class StepCost(_Strict):
    """A step's time is the sum of these seconds, each times its count."""

    fixed: Annotated[float, Field(ge=1e-6, le=3600)]
    # For each token computed, drafts included.
    row: _Seconds
    # More for each row whose next token is sampled.
    output: _Seconds
    # For each cached token of each decoding request.
    read: _Seconds
    # For each prompt token computed, times the tokens before it.
    pair: _Seconds

    def prompt_seconds(self, start: float, tokens: float) -> float:
        """For prompt tokens from position `start` on, without the steps' fixed cost."""
        return tokens * (self.row + self.pair * (start + tokens / 2))


class PodCost(_Strict):
    gpus: _Count
    kv_tokens: _Count
    step_tokens: _Count
    # The most requests that a verifier runs at once.
    places: _Count = 64
    loading_seconds: _Seconds
    step_seconds: StepCost

    def read_seconds(self, start: int, tokens: int) -> float:
        """For reading a prompt in full steps."""
        step = self.step_seconds
        return step.prompt_seconds(start, tokens) + tokens / self.step_tokens * step.fixed


class CostModel(_Strict):
    version: Literal[1]
    description: str
    verifier: PodCost
    drafter: PodCost
    # The draft model on a verifier's hardware.
    colocated_step_seconds: StepCost
    # The chance that a draft token is accepted, if the one before it was.
    acceptance: Annotated[float, Field(ge=0, le=1)]
    # For each token whose KV comes from another verifier.
    fetch_seconds: _Seconds


def read_costs(path: Path) -> CostModel:
    try:
        return CostModel.model_validate_json(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read the cost model {path}: {error.strerror}") from error
    except ValidationError as error:
        # A file of another version is wrong in other ways too, and those would mislead.
        first = min(error.errors(), key=lambda problem: problem["loc"] != ("version",))
        place = ".".join(map(str, first["loc"]))
        raise SetupError(f"the cost model {path}: {place + ': ' if place else ''}{first['msg']}") from error
