"""Steps and sampler outputs, to and from their messages."""

from collections.abc import Iterable, Sequence

from foredraft_common.sampling_params_wire import pack_params, unpack_params
from foredraft_engine.sampling import SamplerOutput, SamplingMetadata, SequenceData
from foredraft_engine.step import Segment
from foredraft_proto.internal.ranks_pb2 import RankSamplerOutputs, RankStep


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


def pack_sampler_inputs(sampler_inputs: Sequence[SamplingMetadata]) -> RankStep:
    step = RankStep()
    indices: dict[int, int] = {}
    for sampler_input in sampler_inputs:
        seq_data = sampler_input.seq_data
        if id(seq_data) not in indices:
            indices[id(seq_data)] = len(indices)
            step.sequences.add(
                params=pack_params(seq_data.params),
                output_length=seq_data.output_length,
                tokens=seq_data.tokens if seq_data.params.has_penalties else (),
            )
        step.sampler_inputs.add(
            row=sampler_input.row,
            seq_data=indices[id(seq_data)],
            path=sampler_input.path,
            logprobs=sampler_input.logprobs,
            guesses=sampler_input.guesses,
            allowed=sampler_input.allowed,
        )
    return step


def unpack_sampler_inputs(step: RankStep) -> list[SamplingMetadata]:
    def unpack(seq_data: RankStep.SequenceData) -> SequenceData:
        # Without penalties a sampler uses only the output's length.
        tokens = list(seq_data.tokens) or [0] * seq_data.output_length
        params = unpack_params(seq_data.params)
        return SequenceData(tokens, len(tokens) - seq_data.output_length, params, b"")

    sequences = [unpack(seq_data) for seq_data in step.sequences]
    return [
        SamplingMetadata(
            one.row,
            sequences[one.seq_data],
            list(one.path),
            one.logprobs if one.HasField("logprobs") else None,
            one.guesses,
            one.allowed,
        )
        for one in step.sampler_inputs
    ]


def pack_sampler_outputs(outputs: Sequence[SamplerOutput]) -> bytes:
    def pack(pairs: Iterable[tuple[int, float]]) -> list[RankSamplerOutputs.Scored]:
        return [RankSamplerOutputs.Scored(token=token, score=score) for token, score in pairs]

    message = RankSamplerOutputs()
    for one in outputs:
        message.outputs.add(
            token=one.token,
            logprob=one.logprob,
            top_logprobs=pack(one.top_logprobs),
            guesses=pack(one.guesses),
        )
    return message.SerializeToString()


def unpack_sampler_outputs(data: bytes) -> list[SamplerOutput]:
    def unpack(scored: Iterable[RankSamplerOutputs.Scored]) -> list[tuple[int, float]]:
        return [(one.token, one.score) for one in scored]

    return [
        SamplerOutput(one.token, one.logprob, unpack(one.top_logprobs), unpack(one.guesses))
        for one in RankSamplerOutputs.FromString(data).outputs
    ]
