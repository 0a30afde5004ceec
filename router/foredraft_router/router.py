"""The one request path, which gRPC and HTTP adapt."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from foredraft import rpc
from foredraft.errors import FingerprintMismatchError, ForedraftError, ModelNotFoundError, UnavailableError
from foredraft.grammars import Grammars
from foredraft.switches import FEATURES
from foredraft.telemetry import about, gauge
from foredraft_proto.v1 import generation_pb2
from foredraft_router.generation import Generation
from foredraft_router.job import read_job
from foredraft_router.journey import Fleet
from foredraft_router.peer import Peer
from foredraft_router.prefix_index import Prefix
from foredraft_router.prompts import PromptEncoder
from foredraft_router.replies.formats import ReplyStyle
from foredraft_router.replies.planner import ReplyPlanner, requires_calls
from foredraft_router.token_text import TokenText

_log = logging.getLogger(__name__)


class Router:
    def __init__(
        self, model: str, encoder: PromptEncoder, grammars: Grammars, fleet: Fleet, request_seconds: float
    ) -> None:
        self.model = model
        self.members = fleet.members
        self.metrics = fleet.metrics
        self.url = ""
        self.running = 0
        self.draining = False
        self._fleet = fleet
        self._encoder = encoder
        self._planner = ReplyPlanner(encoder, grammars)
        self._token_text = TokenText(encoder.tokenizer)
        self._request_seconds = request_seconds
        gauge(self.metrics.registry, "foredraft_open_requests", "Requests under way.", lambda: self.running)
        gauge(self.metrics.registry, "foredraft_draining", "1 after SIGTERM.", lambda: self.draining)

    @property
    def problem(self) -> str:
        return "it is draining" if self.draining else "" if self.members.ready else "no verifier is ready"

    @asynccontextmanager
    async def generate(
        self, request: generation_pb2.GenerateRequest, seconds: float | None = None, *, clamp: bool = False
    ) -> AsyncIterator[Generation]:
        """Checks and admits a request. Leaving the context cancels whatever is left of it.

        With `clamp`, a max_tokens beyond the room in the context is lowered instead of refused.
        """
        arrived, generation, outcome = time.monotonic(), None, "cancelled"
        self.running += 1
        try:
            if self.draining:
                raise UnavailableError("this router is draining", reason="DRAINING")
            if request.HasField("token_ids"):
                self.check_model(request.model)
                prompt = list(request.token_ids.ids)
            else:
                contexts = (peer.description.context_length for peer in self.members.verifiers)
                prompt = await self.tokenize(request, max(contexts, default=0) or None)
            style, grammar = self._planner.style(request, prompt), ""
            if request.HasField("output_format") or requires_calls(request.chat):
                model = self.members.ready_verifiers()[0].description
                grammar = await asyncio.to_thread(self._planner.grammar, request, style, model)
            generation, verifier, prefix = self._place(request, prompt, style, grammar, clamp)
            limit = self._request_seconds if seconds is None else min(seconds, self._request_seconds)
            await generation.admit(verifier, prefix, limit)
            _log.info("request started", extra=about(generation.start.request_id, prompt_tokens=len(prompt)))
            yield generation
        except ForedraftError as error:
            outcome = error.reason.lower()
            raise
        finally:
            self.running -= 1
            if generation:
                generation.close()
                outcome = self._record_end(generation, arrived, outcome)
            self.metrics.requests.labels(outcome).inc()

    def _place(
        self,
        request: generation_pb2.GenerateRequest,
        prompt: list[int],
        style: ReplyStyle,
        grammar: str,
        clamp: bool,
    ) -> tuple[Generation, Peer, Prefix]:
        fingerprint, placement = request.resume.fingerprint, self._fleet.placement
        candidates = [
            peer for peer in self.members.ready_verifiers() if fingerprint in ("", peer.fingerprint)
        ]
        if not candidates:
            raise FingerprintMismatchError(f"no ready verifier has the fingerprint {fingerprint[:64]!r}")
        if grammar:
            able = [
                one for one in candidates if one.description.versions.newest >= rpc.GRAMMAR_VERSIONS.oldest
            ]
            candidates = able or candidates
        # The roomiest has the last word on what is too long, and it checks the ids before they are hashed.
        roomiest = max(candidates, key=lambda peer: peer.description.context_length)
        job = read_job(request, prompt, roomiest.description, clamp=clamp)
        length = len(prompt) + job.max_tokens
        prefix = Prefix([*prompt, *job.received.get(0, ())], job.cache_scope)
        needed = length if request.stopping.HasField("max_tokens") else prefix.length + 1
        fitting = [peer for peer in candidates if peer.description.context_length >= needed]
        verifier = placement.best(fitting or [roomiest], prefix)
        if verifier is not roomiest:
            job = read_job(request, prompt, verifier.description, clamp=clamp)
        job = replace(job, style=style, grammar=grammar)
        reader = placement.prefill_verifier(verifier, prefix, len(prompt) + job.max_tokens)
        generation = Generation(job, self.model, self._token_text, self._fleet, verifier.fingerprint)
        return generation, reader or verifier, prefix

    def _record_end(self, generation: Generation, arrived: float, outcome: str) -> str:
        seconds, tokens = time.monotonic() - arrived, generation.generated_tokens
        if tokens:
            self.metrics.first_token_seconds.observe(generation.first_token_at - arrived)
        if tokens > 1:
            self.metrics.token_seconds.observe(
                (generation.last_token_at - generation.first_token_at) / (tokens - 1)
            )
        if generation.is_whole:
            self.metrics.request_seconds.observe(seconds)
            outcome = "ok"
        elif generation.failure:
            outcome = generation.failure.reason.lower()
        facts = about(generation.start.request_id, outcome=outcome, tokens=tokens, seconds=round(seconds, 3))
        _log.info("request ended", extra=facts)
        return outcome

    async def tokenize(
        self,
        request: generation_pb2.GenerateRequest | generation_pb2.TokenizeRequest,
        context_length: int | None = None,
    ) -> list[int]:
        self.check_model(request.model)
        # In a thread, so that a long prompt stalls no stream.
        if request.HasField("chat"):
            return await asyncio.to_thread(self._encoder.encode_chat, request.chat, context_length)
        return await asyncio.to_thread(self._encoder.encode_text, request.text, context_length)

    def model_info(self, model: str) -> generation_pb2.GetModelInfoResponse:
        self.check_model(model)
        descriptions = [peer.description for peer in self.members.ready_verifiers()]
        return generation_pb2.GetModelInfoResponse(
            model=self.model,
            context_length=min(one.context_length for one in descriptions),
            vocab_size=descriptions[0].vocab_size,
            eos_token_ids=descriptions[0].eos_token_ids,
            fingerprints=sorted({one.member.fingerprint for one in descriptions}),
        )

    async def status(self, own_address: str) -> generation_pb2.GetClusterStatusResponse:
        await self.members.refresh()
        ready = not self.problem
        own = generation_pb2.Member(
            role=generation_pb2.ROLE_ROUTER,
            address=own_address,
            pid=os.getpid(),
            ready=ready,
            running=self.running,
            model=self.model,
            problem=self.problem,
            metrics_url=f"{self.url}/metrics",
        )
        members = [own, *(peer.to_member() for peer in self.members.peers)]
        off = [feature for feature in FEATURES if not self.members.switches.is_on(feature)]
        return generation_pb2.GetClusterStatusResponse(ready=ready, members=members, switched_off=off)

    def check_model(self, model: str) -> None:
        if model not in ("", self.model):
            raise ModelNotFoundError(
                f"unknown model {model[:200]!r}: this cluster serves {self.model!r}", field="model"
            )
