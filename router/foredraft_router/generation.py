"""One request under way: a journey for each choice, merged into one stream of events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial

from foredraft.chunks import join_chunks
from foredraft.errors import ForedraftError, InvalidRequestError, UnavailableError
from foredraft_proto.internal import verifier_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.answer import Answer
from foredraft_router.chunking import make_chunks
from foredraft_router.job import Job
from foredraft_router.journey import Fleet, Journey, Party
from foredraft_router.peer import Peer
from foredraft_router.prefix_index import Prefix
from foredraft_router.token_text import TokenText

_Event = generation_pb2.GenerateStreamResponse
_ADMISSION_SECONDS = 15


class Generation:
    """Call `admit`, then read `events`. Call `close` whatever happens: that cancels the verifier's work."""

    def __init__(self, job: Job, model: str, token_text: TokenText, fleet: Fleet, fingerprint: str) -> None:
        self.start = generation_pb2.StreamStart(
            request_id=uuid.uuid4().hex,
            model=model,
            seed=job.rules.seed,
            fingerprint=fingerprint,
        )
        self._job = job
        self._token_text = token_text
        self._fleet = fleet
        self._party = Party(job, self.start)
        self.failure: ForedraftError | None = None
        self.generated_tokens = 0
        # When the first and the latest tokens came.
        self.first_token_at = self.last_token_at = 0.0
        self._answers = [self._replay(index) for index in range(job.choices)]
        self._cached_tokens = len(job.prompt)
        self._speculation = generation_pb2.SpeculationStats()
        # Bounded by the answers' lengths. None says that a choice was admitted.
        self._inbox: asyncio.Queue[generation_pb2.Chunk | Exception | None] = asyncio.Queue()
        self._early: list[generation_pb2.Chunk] = []
        self._tasks: list[asyncio.Task[None]] = []

    def _replay(self, index: int) -> Answer:
        answer = Answer(self._job, self._token_text, index)
        for token in self._job.received.get(index, ()):
            if answer.finish_reason:
                raise InvalidRequestError(
                    f"resume holds tokens after the end of choice {index}", field="resume"
                )
            answer.add(token)
        return answer

    async def admit(self, verifier: Peer, prefix: Prefix, seconds: float) -> None:
        """Returns once every choice has been taken, by `verifier` if it will. They end within `seconds`."""
        deadline = time.monotonic() + seconds
        for index, answer in enumerate(self._answers):
            if not answer.finish_reason:
                self._tasks.append(asyncio.create_task(self._run_choice(index, verifier, prefix, deadline)))
        try:
            async with asyncio.timeout(_ADMISSION_SECONDS):
                for _ in self._tasks:
                    while chunk := await self._receive():
                        self._early.append(chunk)
        except TimeoutError:
            raise UnavailableError(f"{verifier} did not take the request in time") from None

    @property
    def is_whole(self) -> bool:
        return all(answer.finish_reason for answer in self._answers)

    @property
    def usage(self) -> generation_pb2.Usage:
        """So far. The cached tokens are known from the first chunk on."""
        return generation_pb2.Usage(
            prompt_tokens=len(self._job.prompt),
            cached_tokens=self._cached_tokens if self._tasks else 0,
            completion_tokens=sum(len(answer.token_ids) for answer in self._answers),
            reasoning_tokens=sum(answer.reasoning_tokens for answer in self._answers),
        )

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
        yield _Event(end=generation_pb2.StreamEnd(usage=self.usage, speculation=self._speculation))

    async def whole(self) -> generation_pb2.GenerateResponse:
        start = self.start
        response = generation_pb2.GenerateResponse(
            request_id=start.request_id, model=start.model, seed=start.seed, fingerprint=start.fingerprint
        )
        chunks: list[list[generation_pb2.Chunk]] = [[] for _ in self._answers]
        async for event in self.events():
            if event.HasField("chunk"):
                chunks[event.chunk.index].append(event.chunk)
        for index, answer in enumerate(self._answers):
            response.choices.append(join_chunks(index, chunks[index]))
            response.choices[index].finish_reason = answer.finish_reason
        response.usage.CopyFrom(event.end.usage)
        response.speculation.CopyFrom(event.end.speculation)
        return response

    async def _receive(self) -> generation_pb2.Chunk | None:
        item = await self._inbox.get()
        if isinstance(item, ForedraftError):
            self.failure = item
        if isinstance(item, Exception):
            raise item
        return item

    async def _run_choice(self, index: int, verifier: Peer, prefix: Prefix, deadline: float) -> None:
        journey = Journey(self._fleet, self._party, index, self._answers[index])
        try:
            await journey.run(
                verifier,
                prefix,
                deadline,
                on_admitted=lambda: self._inbox.put_nowait(None),
                on_step=partial(self._take_step, index),
            )
        except Exception as error:  # The reader raises it; otherwise it would wait for ever.
            self._inbox.put_nowait(error)

    def _take_step(self, index: int, step: verifier_pb2.DecodeResponse) -> None:
        answer = self._answers[index]
        offset, deltas = len(answer.token_ids), []
        for token in step.token_ids:
            deltas.append(answer.add(token))
            if answer.finish_reason:
                break
        # After a move the count is of what the next verifier had, which says nothing of the prompt.
        if offset == len(self._job.received.get(index, ())):
            self._cached_tokens = min(self._cached_tokens, step.cached_tokens)
        self.generated_tokens += len(deltas)
        self.last_token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.last_token_at
        self._speculation.steps += 1
        self._speculation.drafted += step.drafted
        self._speculation.accepted += min(step.accepted, len(deltas))
        for chunk in make_chunks(index, answer, step, deltas, self._token_text):
            self._inbox.put_nowait(chunk)
