"""One request under way: a call to the verifier for each choice, merged into one stream of events."""

import asyncio
import uuid
from collections.abc import AsyncIterator

import grpc

from foredraft import rpc
from foredraft.errors import ForedraftError, InvalidRequestError, UnavailableError, from_rpc_error
from foredraft_proto.internal import verifier_pb2, verifier_pb2_grpc
from foredraft_proto.v1 import generation_pb2
from foredraft_router.answer import Answer
from foredraft_router.job import Job
from foredraft_router.members import Peer
from foredraft_router.token_text import TokenText

_Event = generation_pb2.GenerateStreamResponse
_ADMISSION_SECONDS = 15


class Generation:
    """Call `admit`, then read `events`. Call `close` whatever happens: that cancels the verifier's work."""

    def __init__(
        self, job: Job, model: str, token_text: TokenText, verifier: Peer, drafter: Peer | None
    ) -> None:
        self.start = generation_pb2.StreamStart(
            request_id=uuid.uuid4().hex,
            model=model,
            seed=job.rules.seed,
            fingerprint=verifier.description.member.fingerprint,
        )
        self._job = job
        self._token_text = token_text
        self._verifier = verifier
        self._drafter = drafter
        self._answers = [self._replay(index) for index in range(job.choices)]
        self._cached_tokens = len(job.prompt)
        self._speculation = generation_pb2.SpeculationStats()
        # Bounded by the answers' lengths. None says that a choice was admitted.
        self._inbox: asyncio.Queue[generation_pb2.Chunk | Exception | None] = asyncio.Queue()
        self._early: list[generation_pb2.Chunk] = []
        self._tasks: list[asyncio.Task[None]] = []

    def _replay(self, index: int) -> Answer:
        answer = Answer(self._job, self._token_text)
        for token in self._job.received.get(index, ()):
            if answer.finish_reason:
                raise InvalidRequestError(
                    f"resume holds tokens after the end of choice {index}", field="resume"
                )
            answer.add(token)
        return answer

    async def admit(self, seconds: float) -> None:
        """Returns once the verifier has taken every choice. They all end within `seconds`."""
        for index, answer in enumerate(self._answers):
            if not answer.finish_reason:
                self._count_assigned(1)
                self._tasks.append(asyncio.create_task(self._run_choice(index, seconds)))
                self._tasks[-1].add_done_callback(lambda _: self._count_assigned(-1))
        try:
            async with asyncio.timeout(_ADMISSION_SECONDS):
                for _ in self._tasks:
                    while chunk := await self._receive():
                        self._early.append(chunk)
        except TimeoutError:
            raise UnavailableError(f"{self._verifier} did not take the request in time") from None

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def events(self) -> AsyncIterator[_Event]:
        yield _Event(start=self.start)
        unfinished = len(self._tasks)
        while unfinished:
            if chunk := self._early.pop(0) if self._early else await self._receive():
                unfinished -= bool(chunk.finish_reason)
                yield _Event(chunk=chunk)
        usage = generation_pb2.Usage(
            prompt_tokens=len(self._job.prompt),
            cached_tokens=self._cached_tokens if self._tasks else 0,
            completion_tokens=sum(len(answer.token_ids) for answer in self._answers),
        )
        yield _Event(end=generation_pb2.StreamEnd(usage=usage, speculation=self._speculation))

    async def whole(self) -> generation_pb2.GenerateResponse:
        start = self.start
        response = generation_pb2.GenerateResponse(
            request_id=start.request_id, model=start.model, seed=start.seed, fingerprint=start.fingerprint
        )
        texts: list[list[str]] = [[] for _ in self._answers]
        choices = [response.choices.add(index=index) for index in range(len(self._answers))]
        async for event in self.events():
            if event.HasField("chunk"):
                texts[event.chunk.index].append(event.chunk.text)
                choices[event.chunk.index].token_ids.extend(event.chunk.token_ids)
                choices[event.chunk.index].logprobs.extend(event.chunk.logprobs)
        for choice, pieces, answer in zip(choices, texts, self._answers, strict=True):
            choice.text, choice.finish_reason = "".join(pieces), answer.finish_reason
        response.usage.CopyFrom(event.end.usage)
        response.speculation.CopyFrom(event.end.speculation)
        return response

    async def _receive(self) -> generation_pb2.Chunk | None:
        item = await self._inbox.get()
        if isinstance(item, Exception):
            raise item
        return item

    def _count_assigned(self, change: int) -> None:
        for peer in filter(None, (self._verifier, self._drafter)):
            peer.assigned += change

    async def _run_choice(self, index: int, seconds: float) -> None:
        try:
            await self._decode(index, seconds)
        except grpc.RpcError as failure:
            self._inbox.put_nowait(self._explain(failure))
        except Exception as error:  # The reader raises it; otherwise it would wait for ever.
            self._inbox.put_nowait(error)

    def _explain(self, failure: grpc.RpcError) -> ForedraftError:
        if failure.code() not in rpc.BROKEN_CONNECTION:
            return from_rpc_error(failure)
        self._verifier.set_problem("a call to it broke")
        return UnavailableError(f"lost {self._verifier}: {failure.details()}", reason="VERIFIER_LOST")

    async def _decode(self, index: int, seconds: float) -> None:
        job, answer = self._job, self._answers[index]
        request = verifier_pb2.DecodeRequest(
            versions=rpc.VERSIONS,
            request_id=self.start.request_id,
            fingerprint=self.start.fingerprint,
            prompt_token_ids=job.prompt,
            output_token_ids=answer.token_ids,
            rules=job.rules_of(index).to_proto(),
            max_tokens=job.max_tokens,
            logprobs=job.logprobs,
            speculation=job.speculation,
            cache_scope=job.cache_scope,
            drafter_address=self._drafter.address if self._drafter else "",
        )
        call = verifier_pb2_grpc.VerifierServiceStub(self._verifier.channel).Decode(request, timeout=seconds)
        try:
            async for step in call:
                self._inbox.put_nowait(self._to_chunk(index, step) if step.token_ids else None)
                if answer.finish_reason:
                    return
            raise UnavailableError(
                f"{self._verifier} stopped before the answer's end", reason="VERIFIER_LOST"
            )
        finally:
            call.cancel()

    def _to_chunk(self, index: int, step: verifier_pb2.DecodeResponse) -> generation_pb2.Chunk:
        answer = self._answers[index]
        offset, pieces = len(answer.token_ids), []
        for token in step.token_ids:
            pieces.append(answer.add(token))
            if answer.finish_reason:
                break
        chunk = generation_pb2.Chunk(
            index=index,
            token_offset=offset,
            token_ids=answer.token_ids[offset:],
            text="".join(pieces),
            logprobs=step.logprobs[: len(pieces)],
            accepted=min(step.accepted, len(pieces)),
            finish_reason=answer.finish_reason,
        )
        for position in chunk.logprobs:
            for entry in (position.chosen, *position.top):
                entry.text = self._token_text.label(entry.token_id)
                entry.utf8 = self._token_text.bytes_of(entry.token_id)
        self._cached_tokens = min(self._cached_tokens, step.cached_tokens)
        self._speculation.steps += 1
        self._speculation.drafted += step.drafted
        self._speculation.accepted += chunk.accepted
        return chunk
