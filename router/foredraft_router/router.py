"""The one request path, which gRPC and HTTP adapt."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from foredraft.errors import ModelNotFoundError
from foredraft_proto.v1 import generation_pb2
from foredraft_router.generation import Generation
from foredraft_router.job import read_job
from foredraft_router.members import Members
from foredraft_router.prompts import PromptEncoder
from foredraft_router.token_text import TokenText

_WITHOUT_MODEL = (generation_pb2.SPECULATION_OFF, generation_pb2.SPECULATION_LOOKUP)


class Router:
    def __init__(self, model: str, encoder: PromptEncoder, members: Members, request_seconds: float) -> None:
        self.model = model
        self.members = members
        self._encoder = encoder
        self._token_text = TokenText(encoder.tokenizer)
        self._request_seconds = request_seconds
        self._running = 0

    @asynccontextmanager
    async def generate(
        self, request: generation_pb2.GenerateRequest, seconds: float | None = None
    ) -> AsyncIterator[Generation]:
        """Checks and admits a request. Leaving the context cancels whatever is left of it."""
        if request.HasField("token_ids"):
            self._check_model(request.model)
            prompt = list(request.token_ids.ids)
        else:
            prompt = await self.tokenize(request)
        verifier = self.members.pick_verifier(request.resume.fingerprint)
        job = read_job(request, prompt, verifier.description)
        drafter = None if job.speculation in _WITHOUT_MODEL else self.members.pick_drafter()
        generation = Generation(job, self.model, self._token_text, verifier, drafter)
        self._running += 1
        try:
            await generation.admit(
                self._request_seconds if seconds is None else min(seconds, self._request_seconds)
            )
            yield generation
        finally:
            self._running -= 1
            generation.close()

    async def tokenize(
        self, request: generation_pb2.GenerateRequest | generation_pb2.TokenizeRequest
    ) -> list[int]:
        self._check_model(request.model)
        # In a thread, so that a long prompt stalls no stream.
        if request.HasField("chat"):
            return await asyncio.to_thread(self._encoder.encode_chat, request.chat)
        return await asyncio.to_thread(self._encoder.encode_text, request.text)

    def model_info(self, model: str) -> generation_pb2.GetModelInfoResponse:
        self._check_model(model)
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
        ready = self.members.ready
        own = generation_pb2.Member(
            role=generation_pb2.ROLE_ROUTER,
            address=own_address,
            pid=os.getpid(),
            ready=ready,
            running=self._running,
            model=self.model,
            problem="" if ready else "no verifier is ready",
        )
        members = [own, *(peer.to_member() for peer in self.members.peers)]
        return generation_pb2.GetClusterStatusResponse(ready=ready, members=members)

    def _check_model(self, model: str) -> None:
        if model not in ("", self.model):
            raise ModelNotFoundError(
                f"unknown model {model[:200]!r}: this cluster serves {self.model!r}", field="model"
            )
