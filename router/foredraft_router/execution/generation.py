"""One request under way: a sequence run for each choice, merged into one stream of events."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from functools import partial

from foredraft.chunks import join_chunks
from foredraft.errors import ForedraftError, InvalidRequestError, UnavailableError
from foredraft_proto.internal import verifier_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.limits import MAX_OPEN_SEQUENCES
from foredraft_router.execution.sequence_run import ClusterState, RequestGroup, SequenceRun
from foredraft_router.inputs.validation import ValidatedRequest
from foredraft_router.outputs.chunking import add_spellings, make_chunks
from foredraft_router.outputs.sequence_output import SequenceOutput
from foredraft_router.outputs.token_text import TokenText
from foredraft_router.routing.peer import Peer
from foredraft_router.routing.prefix_index import Prefix

_Event = generation_pb2.GenerateStreamResponse
_ADMISSION_SECONDS = 15
# How many choices await a verifier's word at once, so that other requests get in between them.
_ADMITTED_AT_ONCE = 4


class Generation:
    """Call `admit`, then read `events`. Call `close` whatever happens: that cancels the verifier's work.

    There is a job for each prompt, and the choices are numbered through all of them.
    """

    def __init__(
        self,
        validated_requests: Sequence[ValidatedRequest],
        start: generation_pb2.StreamStart,
        token_text: TokenText,
        cluster: ClusterState,
    ) -> None:
        self.start = start
        self.token_text = token_text
        self.prompts = [validated.prompt for validated in validated_requests]
        self.choices_per_prompt = validated_requests[0].choices
        self._cluster = cluster
        lost: set[str] = set()
        self._groups = [RequestGroup(validated, start, lost) for validated in validated_requests]
        # For each prompt. They are complete before its first chunk.
        self.prompt_logprobs = [group.prompt_logprobs for group in self._groups]
        self.failure: ForedraftError | None = None
        self.generated_tokens = 0
        # When the first and the latest tokens came.
        self.first_token_at = self.last_token_at = 0.0
        self._answers = [
            self._replay(validated, choice)
            for validated in validated_requests
            for choice in range(validated.choices)
        ]
        self._unfinished = [index for index, answer in enumerate(self._answers) if not answer.finish_reason]
        self._cached_tokens: dict[int, int] = {}
        self._prefixes: dict[int, Prefix] = {}
        self._speculation = generation_pb2.SpeculationStats()
        # By prompt, the chunks that wait for its scores.
        self._held_back: dict[int, list[generation_pb2.Chunk]] = {
            prompt: []
            for prompt, validated in enumerate(validated_requests)
            if validated.prompt_logprobs is not None
        }
        # Bounded by the answers' lengths. None says that a choice was admitted.
        self._inbox: asyncio.Queue[_Event | Exception | None] = asyncio.Queue()
        self._early: deque[_Event] = deque()
        self._tasks: list[asyncio.Task[None]] = []
        self._deadline = 0.0

    def _replay(self, validated: ValidatedRequest, choice: int) -> SequenceOutput:
        answer = SequenceOutput(validated, self.token_text, choice)
        for token in validated.received.get(choice, ()):
            if answer.finish_reason:
                raise InvalidRequestError(
                    f"resume holds tokens after the end of choice {choice}", field="resume"
                )
            answer.add(token)
        return answer

    async def admit(self, verifier: Peer, prefix: Prefix, seconds: float) -> None:
        """Returns once the first choices have been taken. The rest start as those end, within `seconds`.

        The first prompt, whose `prefix` this is, goes to `verifier` if that will have it.
        """
        self._deadline, self._prefixes[0] = time.monotonic() + seconds, prefix
        count = min(len(self._unfinished), MAX_OPEN_SEQUENCES)
        try:
            for admitted in range(count):
                while len(self._tasks) < min(count, admitted + _ADMITTED_AT_ONCE):
                    self._start_next(verifier)
                async with asyncio.timeout(_ADMISSION_SECONDS):
                    while event := await self._receive():
                        self._early.append(event)
        except TimeoutError:
            raise UnavailableError(f"{verifier} did not take the request in time") from None

    @property
    def is_whole(self) -> bool:
        return all(answer.finish_reason for answer in self._answers)

    @property
    def usage(self) -> generation_pb2.Usage:
        """So far. A prompt's cached tokens are known from its first chunk on."""
        return generation_pb2.Usage(
            prompt_tokens=sum(map(len, self.prompts)),
            cached_tokens=sum(self._cached_tokens.values()),
            completion_tokens=sum(len(answer.token_ids) for answer in self._answers),
            reasoning_tokens=sum(answer.reasoning_tokens for answer in self._answers),
        )

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def events(self) -> AsyncIterator[_Event]:
        yield _Event(start=self.start)
        unfinished = len(self._unfinished)
        while unfinished:
            if event := self._early.popleft() if self._early else await self._receive():
                if event.chunk.finish_reason:
                    unfinished -= 1
                    if len(self._tasks) < len(self._unfinished):
                        self._start_next(None)
                yield event
        yield _Event(end=generation_pb2.StreamEnd(usage=self.usage, speculation=self._speculation))

    async def whole(self) -> generation_pb2.GenerateResponse:
        """With the scores of the first prompt only."""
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
        response.prompt_logprobs.extend(self.prompt_logprobs[0])
        response.usage.CopyFrom(event.end.usage)
        response.speculation.CopyFrom(event.end.speculation)
        return response

    async def _receive(self) -> _Event | None:
        item = await self._inbox.get()
        if isinstance(item, ForedraftError):
            self.failure = item
        if isinstance(item, Exception):
            raise item
        return item

    def _start_next(self, verifier: Peer | None) -> None:
        """Without a `verifier`, the choice takes the place of one that has ended."""
        index = self._unfinished[len(self._tasks)]
        self._tasks.append(asyncio.create_task(self._run_choice(index, verifier)))

    async def _run_choice(self, index: int, verifier: Peer | None) -> None:
        prompt, choice = divmod(index, self.choices_per_prompt)
        group = self._groups[prompt]
        sequence_run = SequenceRun(
            self._cluster, group, choice, self._answers[index], admitted=verifier is None
        )
        try:
            if prompt not in self._prefixes:
                self._prefixes[prompt] = Prefix(group.validated.prompt, group.validated.cache_scope)
            await sequence_run.run(
                None if prompt else verifier,
                self._prefixes[prompt],
                self._deadline,
                on_admitted=lambda: self._inbox.put_nowait(None),
                on_step=partial(self._take_step, index),
            )
        except Exception as error:  # The reader raises it; otherwise it would wait for ever.
            self._inbox.put_nowait(error)

    def _take_step(self, index: int, step: verifier_pb2.DecodeResponse) -> None:
        prompt, choice = divmod(index, self.choices_per_prompt)
        validated, answer = self._groups[prompt].validated, self._answers[index]
        # After a move the count is of what the next verifier had, which says nothing of the prompt.
        if len(answer.token_ids) == len(validated.received.get(choice, ())):
            cached = self._cached_tokens.get(prompt, len(validated.prompt))
            self._cached_tokens[prompt] = min(cached, step.cached_tokens)
        if choice == 0 and prompt in self._held_back:
            self._take_scores(prompt, step)
        if step.token_ids:
            chunks = self._take_tokens(index, step)
        elif step.finish_reason:
            answer.finish_reason = step.finish_reason
            chunks = [generation_pb2.Chunk(index=index, finish_reason=step.finish_reason)]
        else:
            return
        if prompt in self._held_back:
            self._held_back[prompt] += chunks
        else:
            for chunk in chunks:
                self._inbox.put_nowait(_Event(chunk=chunk))

    def _take_scores(self, prompt: int, step: verifier_pb2.DecodeResponse) -> None:
        scores = self.prompt_logprobs[prompt]
        add_spellings(step.prompt_logprobs, self.token_text)
        scores += step.prompt_logprobs
        if len(scores) == len(self.prompts[prompt]) - 1:
            self._inbox.put_nowait(_Event(prompt_logprobs=generation_pb2.PromptLogprobs(logprobs=scores)))
            for chunk in self._held_back.pop(prompt):
                self._inbox.put_nowait(_Event(chunk=chunk))

    def _take_tokens(self, index: int, step: verifier_pb2.DecodeResponse) -> list[generation_pb2.Chunk]:
        answer, deltas = self._answers[index], []
        for token in step.token_ids:
            deltas.append(answer.add(token))
            if answer.finish_reason:
                break
        self.generated_tokens += len(deltas)
        self.last_token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.last_token_at
        self._speculation.steps += 1
        self._speculation.drafted += step.drafted
        self._speculation.accepted += min(step.accepted, len(deltas))
        return list(make_chunks(index, answer, step, deltas, self.token_text))
