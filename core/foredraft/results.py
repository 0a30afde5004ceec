"""What the client returns. The fields are those of `foredraft.v1`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from foredraft_proto.v1 import generation_pb2

FinishReason = Literal["stop", "length", "tool_calls"]
_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class Logprob:
    token_id: int
    logprob: float
    text: str
    utf8: bytes


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    chosen: Logprob
    top: list[Logprob]


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """`arguments` is a JSON object as text."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class ToolCallDelta:
    """The next piece of the call at `index`. The first piece has the id and the name."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """The next tokens of one choice. The first `accepted` of them were drafts."""

    index: int
    token_offset: int
    token_ids: list[int]
    text: str
    logprobs: list[TokenLogprobs]
    accepted: int
    finish_reason: FinishReason | None
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    stop_string: str = ""


@dataclass(frozen=True, kw_only=True)
class Choice:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str = ""


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True, kw_only=True)
class SpeculationStats:
    """After a broken stream, these count from the last resumption."""

    steps: int
    drafted: int
    accepted: int


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Seen from the client: from the call to the first token, and from there to the last."""

    first_token_s: float
    decode_s: float


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole answer. Its properties are those of the first choice."""

    request_id: str
    model: str
    seed: int
    fingerprint: str
    choices: list[Choice]
    usage: Usage
    speculation: SpeculationStats
    timing: Timing
    # One entry for each prompt token after the first, if the request asked for them.
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    model: str
    context_length: int
    vocab_size: int
    eos_token_ids: list[int]
    fingerprints: list[str]
    # The settings of a request that gives none, named as in `Options`.
    default_sampling: dict[str, float] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    # The LoRA adapters that this caller may give as `model`.
    adapters: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Member:
    """One process. `role` is "router", "verifier" or "drafter"."""

    role: str
    address: str
    pid: int
    running: int
    ready: bool
    model: str
    fingerprint: str
    kv_blocks_used: int
    kv_blocks_total: int
    problem: str
    queued: int = 0
    generated_tokens: int = 0
    accepted_tokens: int = 0
    metrics_url: str = ""


@dataclass(frozen=True, kw_only=True)
class ClusterStatus:
    ready: bool
    members: list[Member]
    switched_off: tuple[str, ...] = ()


def finish_reason_name(reason: generation_pb2.FinishReason.ValueType) -> FinishReason | None:
    if not reason:
        return None
    if reason == generation_pb2.FINISH_REASON_TOOL_CALLS:
        return "tool_calls"
    return "length" if reason == generation_pb2.FINISH_REASON_LENGTH else "stop"


def read_message(kind: type[_Result], message: Any, **converted: Any) -> _Result:
    """Copies a message's fields into the dataclass with the same ones. `converted` replaces some."""
    for name in (one.name for one in fields(kind)):  # type: ignore[arg-type]
        if name not in converted:
            value = getattr(message, name)
            is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
            converted[name] = list(value) if is_list else value
    return kind(**converted)


def read_logprobs(positions: Sequence[generation_pb2.TokenLogprobs]) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(
            chosen=read_message(Logprob, at.chosen), top=[read_message(Logprob, one) for one in at.top]
        )
        for at in positions
    ]


def _read_piece(
    kind: type[_Result], call_kind: type, piece: generation_pb2.Chunk | generation_pb2.Choice
) -> _Result:
    return read_message(
        kind,
        piece,
        logprobs=read_logprobs(piece.logprobs),
        tool_calls=[read_message(call_kind, call) for call in piece.tool_calls],
        finish_reason=finish_reason_name(piece.finish_reason),
    )


def read_chunk(chunk: generation_pb2.Chunk) -> Chunk:
    return _read_piece(Chunk, ToolCallDelta, chunk)


def read_choice(choice: generation_pb2.Choice) -> Choice:
    return _read_piece(Choice, ToolCall, choice)


def read_model_info(info: generation_pb2.GetModelInfoResponse) -> ModelInfo:
    defaults = {setting.name: value for setting, value in info.default_sampling.ListFields()}
    return read_message(ModelInfo, info, default_sampling=defaults)


def read_status(status: generation_pb2.GetClusterStatusResponse) -> ClusterStatus:
    members = [read_message(Member, member, role=role_name(member.role)) for member in status.members]
    return ClusterStatus(ready=status.ready, members=members, switched_off=tuple(status.switched_off))


def role_name(role: generation_pb2.Role.ValueType) -> str:
    known = role in generation_pb2.Role.values()
    return generation_pb2.Role.Name(role).removeprefix("ROLE_").lower() if known else "unspecified"
