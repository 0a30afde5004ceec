"""One request under way: its sequences, merged into one stream of events."""

import asyncio
import copy
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from functools import partial

from foredraft.chunks import join_chunks
from foredraft.errors import ForedraftError, InvalidRequestError, UnavailableError
from foredraft_proto.internal import verifier_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.execution.sequence_run import ClusterState, RequestGroup, SequenceRun
from foredraft_router.inputs.validation import ValidatedRequest
from foredraft_router.outputs.chunking import UnsentTokens, add_token_text
from foredraft_router.outputs.sequence_output import SequenceOutput
from foredraft_router.outputs.token_text import TokenText
from foredraft_router.routing.peer import Peer
from foredraft_router.routing.prefix_index import Prefix

_Event = generation_pb2.GenerateStreamResponse
_ADMISSION_SECONDS = 15
# A verifier reads an adapter, and may download it, before it admits the sequence.
_ADAPTER_SECONDS = 120
# How many sequences await a verifier's admission at once, so that other requests get in between them.
_ADMITTED_AT_ONCE = 4
# While a client is behind, further steps join its next chunk until that has this many tokens.
_MERGED_TOKENS = 256


class Generation:
    """Call `admit`, then read `events`. Call `close` whatever happens: that cancels the verifier's work.

    There is a validated request for each prompt, and the sequences are numbered through all of them.
    """

    def __init__(
        self,
        requests: Sequence[ValidatedRequest],
        start: generation_pb2.StreamStart,
        token_text: TokenText,
        cluster: ClusterState,
        *,
        reports_accepted: bool,
    ) -> None:
        """With `reports_accepted`, steps are merged only where a chunk's `accepted` stays true."""
        self._reports_accepted = reports_accepted
        self.start = start
        self.token_text = token_text
        self.prompts = [request.prompt for request in requests]
        self.choices_per_prompt = requests[0].choices
        self._cluster = cluster
        lost: set[str] = set()
        self._groups = [RequestGroup(request, start, lost) for request in requests]
        # For each prompt. They are complete before its first chunk.
        self.prompt_logprobs = [group.prompt_logprobs for group in self._groups]
        self.failure: ForedraftError | None = None
        self.generated_tokens = 0
        # When the first and the latest tokens came.
        self.first_token_at = self.last_token_at = 0.0
        self._outputs = [
            self._replay(request, choice) for request in requests for choice in range(request.choices)
        ]
        self._unfinished = [index for index, output in enumerate(self._outputs) if not output.finish_reason]
        self._cached_tokens: dict[int, int] = {}
        self._prefixes: dict[int, Prefix] = {}
        self._stepped_at: dict[int, float] = {}
        self._steps = self._drafted = self._accepted = 0
        # By sequence, the tokens that later ones may still join.
        self._unsent: dict[int, UnsentTokens] = {}
        # By prompt, the tokens that wait for its scores.
        self._held_back: dict[int, list[UnsentTokens]] = {
            prompt: [] for prompt, request in enumerate(requests) if request.prompt_logprobs is not None
        }
        # Bounded by the sequences' lengths. None says that a sequence was admitted.
        self._inbox: asyncio.Queue[UnsentTokens | _Event | Exception | None] = asyncio.Queue()
        # What came while other sequences were still being admitted.
        self._early: deque[UnsentTokens | _Event] = deque()
        self._tasks: list[asyncio.Task[None]] = []
        self._deadline = 0.0

    def _replay(self, request: ValidatedRequest, choice: int) -> SequenceOutput:
        output = SequenceOutput(request, self.token_text, choice)
        for token in request.received.get(choice, ()):
            if output.finish_reason:
                raise InvalidRequestError(
                    f"resume holds tokens after the end of choice {choice}", field="resume"
                )
            output.add(token)
        return output

    async def admit(self, verifier: Peer, prefix: Prefix, seconds: float, max_concurrent: int) -> None:
        """Returns once `max_concurrent` sequences are admitted. The rest follow, all within `seconds`.

        The first prompt, whose `prefix` this is, goes to `verifier` if that will have it.
        """
        self._deadline, self._prefixes[0] = time.monotonic() + seconds, prefix
        count = min(len(self._unfinished), max_concurrent)
        patience = _ADMISSION_SECONDS + (_ADAPTER_SECONDS if self._groups[0].request.adapter else 0)
        try:
            for admitted in range(count):
                while len(self._tasks) < min(count, admitted + _ADMITTED_AT_ONCE):
                    self._start_next(verifier)
                async with asyncio.timeout(patience):
                    while event := await self._receive():
                        self._early.append(event)
        except TimeoutError:
            raise UnavailableError(f"{verifier} did not take the request in time") from None

    @property
    def is_finished(self) -> bool:
        return all(output.finish_reason for output in self._outputs)

    @property
    def usage(self) -> generation_pb2.Usage:
        """So far. A prompt's cached tokens are known from its first chunk on."""
        return generation_pb2.Usage(
            prompt_tokens=sum(map(len, self.prompts)),
            cached_tokens=sum(self._cached_tokens.values()),
            completion_tokens=sum(len(output.token_ids) for output in self._outputs),
            reasoning_tokens=sum(output.reasoning_tokens for output in self._outputs),
        )

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def events(self) -> AsyncIterator[_Event]:
        async for item in self.outputs():
            if isinstance(item, UnsentTokens):
                for chunk in item.chunks(self.token_text):
                    yield _Event(chunk=chunk)
            else:
                yield item

    async def outputs(self) -> AsyncIterator[UnsentTokens | _Event]:
        """Like `events`, but it leaves the making of chunks to the reader."""
        yield _Event(start=self.start)
        unfinished = len(self._unfinished)
        while unfinished:
            item = self._early.popleft() if self._early else await self._receive()
            if isinstance(item, UnsentTokens):
                if self._unsent.get(item.index) is item:
                    del self._unsent[item.index]
                if item.finish_reason:
                    unfinished -= 1
                    if len(self._tasks) < len(self._unfinished):
                        self._start_next(None)
            if item:
                yield item
        speculation = generation_pb2.SpeculationStats(
            steps=self._steps, drafted=self._drafted, accepted=self._accepted
        )
        yield _Event(end=generation_pb2.StreamEnd(usage=self.usage, speculation=speculation))

    async def whole(self) -> generation_pb2.GenerateResponse:
        """With the scores of the first prompt only."""
        start = self.start
        response = generation_pb2.GenerateResponse(
            request_id=start.request_id, model=start.model, seed=start.seed, fingerprint=start.fingerprint
        )
        chunks: list[list[generation_pb2.Chunk]] = [[] for _ in self._outputs]
        async for event in self.events():
            if event.HasField("chunk"):
                chunks[event.chunk.index].append(event.chunk)
        for index, output in enumerate(self._outputs):
            response.choices.append(join_chunks(index, chunks[index]))
            response.choices[index].finish_reason = output.finish_reason
        response.prompt_logprobs.extend(self.prompt_logprobs[0])
        response.usage.CopyFrom(event.end.usage)
        response.speculation.CopyFrom(event.end.speculation)
        return response

    async def _receive(self) -> UnsentTokens | _Event | None:
        item = await self._inbox.get()
        if isinstance(item, ForedraftError):
            self.failure = item
        if isinstance(item, Exception):
            raise item
        return item

    def _start_next(self, verifier: Peer | None) -> None:
        """Without a `verifier`, the sequence replaces one that has finished."""
        index = self._unfinished[len(self._tasks)]
        self._tasks.append(asyncio.create_task(self._run_sequence(index, verifier)))

    async def _run_sequence(self, index: int, verifier: Peer | None) -> None:
        prompt, choice = divmod(index, self.choices_per_prompt)
        group = self._groups[prompt]
        sequence_run = SequenceRun(
            self._cluster,
            group,
            choice,
            self._outputs[index],
            on_admitted=partial(self._inbox.put_nowait, None) if verifier else None,
            on_step=partial(self._take_step, index),
        )
        try:
            if prompt not in self._prefixes:
                self._prefixes[prompt] = Prefix(group.request.prompt, group.request.prefix_scope)
            await sequence_run.run(None if prompt else verifier, self._prefixes[prompt], self._deadline)
        except Exception as error:  # The reader raises it; otherwise it would wait for ever.
            self._inbox.put_nowait(error)

    def _take_step(self, index: int, step: verifier_pb2.SequenceResponse) -> None:
        output, tokens, accepted = self._outputs[index], step.token_ids, step.accepted
        prompt, choice = divmod(index, self.choices_per_prompt)
        request = self._groups[prompt].request
        # After a move the count is of what the next verifier had, which says nothing of the prompt.
        if len(output.token_ids) == len(request.received.get(choice, ())):
            cached = self._cached_tokens.get(prompt, len(request.prompt))
            self._cached_tokens[prompt] = min(cached, step.cached_tokens)
        if choice == 0 and prompt in self._held_back:
            self._take_scores(prompt, step)
        if not tokens:
            if step.finish_reason:
                output.finish_reason = self._start_chunk(index, 0).finish_reason = step.finish_reason
            return
        unsent = self._unsent.get(index)
        if not unsent or len(unsent.deltas) >= _MERGED_TOKENS or (accepted and self._reports_accepted):
            unsent = self._start_chunk(index, accepted)
        count = output.extend(tokens, unsent.deltas)
        unsent.token_ids += output.token_ids[-count:]
        if request.logprobs is not None:
            # Copies, so that a slow client does not keep whole messages of other requests alive.
            unsent.logprobs += map(copy.copy, step.logprobs[:count])
        unsent.finish_reason, unsent.stop_string = output.finish_reason, output.stop_string
        self.generated_tokens += count
        self._steps += 1
        self._drafted += step.drafted
        self._accepted += min(accepted, count)
        now = time.monotonic()
        if before := self._stepped_at.get(index):
            self._cluster.metrics.inter_token_seconds.observe((now - before) / count, count)
        self._stepped_at[index] = self.last_token_at = now
        self.first_token_at = self.first_token_at or now

    def _start_chunk(self, index: int, accepted: int) -> UnsentTokens:
        unsent = self._unsent[index] = UnsentTokens(index, len(self._outputs[index].token_ids))
        unsent.accepted = accepted
        if (held_back := self._held_back.get(index // self.choices_per_prompt)) is not None:
            held_back.append(unsent)
        else:
            self._inbox.put_nowait(unsent)
        return unsent

    def _take_scores(self, prompt: int, step: verifier_pb2.SequenceResponse) -> None:
        scores = self.prompt_logprobs[prompt]
        add_token_text(step.prompt_logprobs, self.token_text)
        scores += map(copy.copy, step.prompt_logprobs)
        if len(scores) == len(self.prompts[prompt]) - 1:
            self._inbox.put_nowait(_Event(prompt_logprobs=generation_pb2.PromptLogprobs(logprobs=scores)))
            for unsent in self._held_back.pop(prompt):
                self._inbox.put_nowait(unsent)
