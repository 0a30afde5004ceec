"""Turns a router's messages into requests, and steps' results into messages."""

from collections.abc import Callable

from foredraft.errors import FingerprintMismatchError, ForedraftError, InvalidRequestError, SetupError
from foredraft_common import rpc
from foredraft_common.grammars import Grammars
from foredraft_common.sampling_params import MAX_LOGPROBS, check_fits, check_range, check_token_ids
from foredraft_common.sampling_params_wire import unpack_params
from foredraft_engine.runner import Model
from foredraft_engine.sampling import SamplerOutput, SequenceData
from foredraft_kv.keys import adapter_scope
from foredraft_kv.saving_points import Anchors
from foredraft_proto.internal import verifier_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_verifier.constraint import Constraint
from foredraft_verifier.masks import MaskThreads
from foredraft_verifier.scheduling.request import Request, Speculation, StepOutput

_SPECULATIONS: dict[int, Speculation] = {
    generation_pb2.SPECULATION_OFF: "off",
    generation_pb2.SPECULATION_LOOKUP: "lookup",
}
_FINISH_REASONS = {
    "stop": generation_pb2.FINISH_REASON_STOP,
    "length": generation_pb2.FINISH_REASON_LENGTH,
}


def read_request(
    message: verifier_pb2.SequenceRequest,
    runner: Model,
    emit: Callable[[StepOutput | ForedraftError], object],
) -> Request:
    """Checks everything again, because one bad id in a step would fail every request in it."""
    rpc.check_versions(message.versions)
    if message.fingerprint not in ("", runner.fingerprint):
        raise FingerprintMismatchError(f"this verifier's fingerprint is {runner.fingerprint}")
    if message.HasField("adapter"):
        if not runner.lora:
            raise SetupError("this verifier serves no adapters: start it with --max-loras", reason="LORA_OFF")
        if not (message.adapter.source and message.adapter.digest):
            raise InvalidRequestError("an adapter needs a source and a digest", field="adapter")
    params = unpack_params(message.params)
    params.check_vocabulary(runner.config.vocab_size)
    prompt_length, scoring = len(message.prompt_token_ids), message.HasField("prompt_logprobs")
    check_fits(prompt_length, message.max_tokens, runner.context_length, scoring=scoring)
    if len(message.output_token_ids) >= max(1, message.max_tokens):
        raise InvalidRequestError("the answer already has max_tokens tokens", field="resume")
    tokens = [*message.prompt_token_ids, *message.output_token_ids]
    check_token_ids("token_ids", tokens, runner.config.vocab_size)
    check_range("logprobs", message.logprobs, 0, MAX_LOGPROBS)
    check_range("prompt_logprobs", message.prompt_logprobs, 0, MAX_LOGPROBS)
    # The prompt's scores all come before the first token.
    unscored = 0 if scoring and message.output_token_ids else prompt_length - 1
    check_range("scored", message.scored, prompt_length - 1 - unscored, prompt_length - 1)
    check_range("handover", message.handover.computed, 0, len(tokens) - 1)
    request = Request(
        SequenceData(
            tokens, prompt_length, params, adapter_scope(message.cache_scope, message.adapter.digest)
        ),
        message.max_tokens,
        emit,
        logprobs=message.logprobs if message.HasField("logprobs") else None,
        speculation=_SPECULATIONS.get(message.speculation, "auto"),
        drafter=message.drafter_address,
        drafter_kv_source=message.drafter_kv_source,
        request_id=message.request_id,
        low_priority=message.low_priority,
        tenant=message.tenant,
        prompt_logprobs=message.prompt_logprobs if scoring else None,
    )
    request.scored = message.scored
    if runner.config.recurrent:
        request.anchors = Anchors(frozenset(message.turn_token_ids), frozenset(message.opener_token_ids))
    if message.HasField("handover"):
        request.computed_before, request.interruption = message.handover.computed, "handover"
    elif message.output_token_ids:
        request.computed_before = len(tokens) - 1
    return request


def read_constraint(
    grammar: str, request: Request, runner: Model, grammars: Grammars, threads: MaskThreads
) -> Constraint:
    """It can take a while, so call it through `grammars.run`."""
    seq_data, params = request.seq_data, request.seq_data.params
    # Either could leave no token to choose.
    if params.min_tokens or params.end_token_ids != runner.eos_token_ids:
        raise InvalidRequestError("a grammar needs the model's own end tokens, and no min_tokens")
    tokenizer = grammars.tokenizer(runner.config.vocab_size, runner.eos_token_ids)
    return Constraint(
        grammars.matcher(tokenizer, grammar, seq_data.cache_scope), seq_data, threads, request.tenant
    )


def _logprobs(sample: SamplerOutput) -> generation_pb2.TokenLogprobs:
    return generation_pb2.TokenLogprobs(
        chosen=generation_pb2.Logprob(token_id=sample.token, logprob=sample.logprob),
        top=[generation_pb2.Logprob(token_id=token, logprob=value) for token, value in sample.top_logprobs],
    )


def add_response(message: verifier_pb2.DecodeResponse, call_id: int, output: StepOutput) -> int:
    """Returns how many log probabilities that added."""
    response = message.responses.add(
        call_id=call_id, token_ids=output.tokens, cached_tokens=output.cached_tokens
    )
    if output.drafted:
        response.drafted, response.accepted = output.drafted, output.accepted
    if output.finish_reason:
        response.finish_reason = _FINISH_REASONS[output.finish_reason]
    if not (output.logprobs or output.prompt_logprobs):
        return 0
    response.logprobs.extend(map(_logprobs, output.logprobs))
    response.prompt_logprobs.extend(map(_logprobs, output.prompt_logprobs))
    return sum(1 + len(one.top) for one in (*response.logprobs, *response.prompt_logprobs))
