"""Steps and choices, to and from their messages."""

from collections.abc import Iterable, Sequence

from foredraft.rules_wire import pack_rules, unpack_rules
from foredraft_engine.sampling import Choice, Draw, Transcript
from foredraft_engine.step import Segment
from foredraft_proto.internal.ranks_pb2 import RankChoices, RankStep


def pack_segments(segments: Sequence[Segment]) -> RankStep:
    step = RankStep()
    for one in segments:
        step.segments.add(
            tokens=one.tokens,
            blocks=one.blocks,
            start=one.start,
            position=one.position,
            outputs=one.outputs,
            parents=one.parents,
        )
    return step


def unpack_segments(step: RankStep) -> list[Segment]:
    return [
        Segment(list(one.tokens), list(one.blocks), one.start, one.position, one.outputs, list(one.parents))
        for one in step.segments
    ]


def pack_draws(draws: Sequence[Draw]) -> RankStep:
    step = RankStep()
    places: dict[int, int] = {}
    for draw in draws:
        transcript = draw.transcript
        if id(transcript) not in places:
            places[id(transcript)] = len(places)
            step.transcripts.add(
                rules=pack_rules(transcript.rules),
                output_length=transcript.output_length,
                tokens=transcript.tokens if transcript.rules.has_penalties else (),
            )
        step.draws.add(
            row=draw.row,
            transcript=places[id(transcript)],
            path=draw.path,
            logprobs=draw.logprobs,
            guesses=draw.guesses,
            allowed=draw.allowed,
        )
    return step


def unpack_draws(step: RankStep) -> list[Draw]:
    def unpack(transcript: RankStep.Transcript) -> Transcript:
        # Without penalties a sampler uses only the output's length.
        tokens = list(transcript.tokens) or [0] * transcript.output_length
        rules = unpack_rules(transcript.rules)
        return Transcript(tokens, len(tokens) - transcript.output_length, rules, b"")

    transcripts = [unpack(transcript) for transcript in step.transcripts]
    return [
        Draw(
            one.row,
            transcripts[one.transcript],
            list(one.path),
            one.logprobs if one.HasField("logprobs") else None,
            one.guesses,
            one.allowed,
        )
        for one in step.draws
    ]


def pack_choices(choices: Sequence[Choice]) -> bytes:
    def pack(pairs: Iterable[tuple[int, float]]) -> list[RankChoices.Scored]:
        return [RankChoices.Scored(token=token, score=score) for token, score in pairs]

    message = RankChoices()
    for one in choices:
        message.choices.add(
            token=one.token,
            logprob=one.logprob,
            top_logprobs=pack(one.top_logprobs),
            guesses=pack(one.guesses),
        )
    return message.SerializeToString()


def unpack_choices(data: bytes) -> list[Choice]:
    def unpack(scored: Iterable[RankChoices.Scored]) -> list[tuple[int, float]]:
        return [(one.token, one.score) for one in scored]

    return [
        Choice(one.token, one.logprob, unpack(one.top_logprobs), unpack(one.guesses))
        for one in RankChoices.FromString(data).choices
    ]
