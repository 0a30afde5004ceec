"""Serves a verifier to routers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from foredraft import rpc
from foredraft.errors import FingerprintMismatchError, ForedraftError, InvalidRequestError, OverloadedError
from foredraft.rules import MAX_LOGPROBS, SamplingRules, check_fits, check_range, check_token_ids
from foredraft.worker import Worker, sender
from foredraft_engine.member import MemberService
from foredraft_engine.sampling import Choice, Transcript
from foredraft_proto.internal import verifier_pb2, verifier_pb2_grpc
from foredraft_proto.v1 import generation_pb2
from foredraft_verifier.request import Request, StepOutput
from foredraft_verifier.verifier import Verifier

_log = logging.getLogger(__name__)


def _logprobs(choice: Choice) -> generation_pb2.TokenLogprobs:
    return generation_pb2.TokenLogprobs(
        chosen=generation_pb2.Logprob(token_id=choice.token, logprob=choice.logprob),
        top=[generation_pb2.Logprob(token_id=token, logprob=value) for token, value in choice.top_logprobs],
    )


class _VerifierService(verifier_pb2_grpc.VerifierServiceServicer):
    NAME = verifier_pb2.DESCRIPTOR.services_by_name["VerifierService"].full_name

    def __init__(self, verifier: Verifier, max_requests: int) -> None:
        self._verifier = verifier
        self._max_requests = max_requests
        self._open_calls = 0
        self.worker = Worker(verifier.step)

    def _admit(self, message: verifier_pb2.DecodeRequest, emit: Callable[[StepOutput], object]) -> Request:
        """Checks everything again, because one bad id in a step would fail every request in it."""
        runner = self._verifier.runner
        rpc.check_versions(message.versions)
        if message.fingerprint not in ("", runner.fingerprint):
            raise FingerprintMismatchError(f"this verifier's fingerprint is {runner.fingerprint}")
        rules = SamplingRules.from_proto(message.rules)
        rules.check_vocabulary(runner.config.vocab_size)
        prompt_length = len(message.prompt_token_ids)
        check_fits(prompt_length, message.max_tokens, runner.context_length)
        if len(message.output_token_ids) >= message.max_tokens:
            raise InvalidRequestError("the answer already has max_tokens tokens", field="resume")
        tokens = [*message.prompt_token_ids, *message.output_token_ids]
        check_token_ids("token_ids", tokens, runner.config.vocab_size)
        check_range("logprobs", message.logprobs, 0, MAX_LOGPROBS)
        if self._open_calls >= self._max_requests:
            raise OverloadedError(f"the verifier already holds its limit of {self._max_requests} requests")
        return Request(
            Transcript(tokens, prompt_length, rules, message.cache_scope),
            message.max_tokens,
            emit,
            logprobs=message.logprobs if message.HasField("logprobs") else None,
            speculation=message.speculation,
            drafter=message.drafter_address,
            call_id=message.request_id,
        )

    async def Decode(
        self, request: verifier_pb2.DecodeRequest, context: Any
    ) -> AsyncIterator[verifier_pb2.DecodeResponse]:
        # Bounded by max_tokens, so a slow reader holds up nobody.
        outputs: asyncio.Queue[StepOutput] = asyncio.Queue()
        try:
            admitted = self._admit(request, sender(outputs))
        except ForedraftError as error:
            _log.info("refused request %s: %s", request.request_id, error)
            await rpc.abort(context, error)

        def end(_: object) -> None:
            self._open_calls -= 1
            self.worker.post(partial(self._verifier.remove, admitted))

        # Not a `finally`: a call cancelled during a write leaves this generator suspended.
        context.add_done_callback(end)
        self._open_calls += 1
        self.worker.post(partial(self._verifier.add, admitted))
        yield verifier_pb2.DecodeResponse()
        while True:
            output = await outputs.get()
            yield verifier_pb2.DecodeResponse(
                token_ids=[choice.token for choice in output.choices],
                logprobs=None if admitted.logprobs is None else map(_logprobs, output.choices),
                drafted=output.drafted,
                accepted=output.accepted,
                cached_tokens=output.cached_tokens,
                finish_reason=output.finish_reason,
            )
            if output.finish_reason:
                return


@asynccontextmanager
async def serve_verifier(
    verifier: Verifier, model: str, endpoint: rpc.Endpoint, *, max_requests: int = 512
) -> AsyncIterator[str]:
    """Serves until the context is left. Yields the address."""
    service = _VerifierService(verifier, max_requests)
    server = rpc.Server(endpoint, [service.NAME, MemberService.NAME])
    verifier_pb2_grpc.add_VerifierServiceServicer_to_server(service, server.grpc)
    scheduler = verifier.scheduler
    MemberService(
        generation_pb2.ROLE_VERIFIER, model, verifier.runner, scheduler.pool, scheduler.__len__
    ).add_to(server)
    async with service.worker.running(), server.running():
        yield server.address
