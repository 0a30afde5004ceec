"""Loads and unloads adapters for an admin, over gRPC or HTTP."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from foredraft.errors import (
    DeadlineExceededError,
    ForedraftError,
    InvalidRequestError,
    ModelNotFoundError,
    UnavailableError,
    permission_denied,
)
from foredraft_proto.v1 import adapters_pb2
from foredraft_router.admission.controller import AdmittedRequest
from foredraft_router.admission.local_callers import LocalCallers
from foredraft_router.admission.tenants import ANYONE, DEFAULT_TENANT, Tenant
from foredraft_router.lora.files import read_requested
from foredraft_router.lora.registry import ModelRegistry
from foredraft_router.lora.served import ServedAdapter, check_name, verifiers_for
from foredraft_router.routing.members import POLL_SECONDS, Members

_log = logging.getLogger(__name__)
LOAD_SECONDS = 300.0
# By then the other routers have polled a pod, so the admin's next request may go to any of them.
SPREAD_SECONDS = 2 * POLL_SECONDS


class AdapterAdmin:
    def __init__(
        self, models: ModelRegistry, members: Members, local: LocalCallers, model: Path, lora_dir: Path | None
    ) -> None:
        self._models = models
        self._members = members
        self._local = local
        self._model = model
        self._lora_dir = lora_dir
        # Its own, so that a download that hangs holds up nothing else.
        self._threads = ThreadPoolExecutor(4, "adapter")

    def authorize(self, call: AdmittedRequest, host: str) -> None:
        """`host` is the caller's address."""
        if not call.tenant.admin:
            raise permission_denied("this needs the key of a tenant with admin = true", "NOT_ADMIN")
        # Every client has a key of --api-key, so that key alone must not be enough.
        is_shared = call.tenant is ANYONE or (call.tenant is DEFAULT_TENANT and not self._lora_dir)
        if is_shared and (call.caller.relayed or host not in self._local):
            raise permission_denied(
                "this router takes the call only from its own machine, and not from a proxy or a web page: "
                "for other callers, give it --api-keys, or --api-key with --lora-dir",
                "NOT_LOCAL",
            )

    async def load(self, name: str, path: str, tenant: Tenant, *, replace: bool) -> adapters_pb2.Adapter:
        check_name(name, self._models.names)
        self._check_free(name, replace)
        if not any(peer.description.max_loras for peer in self._members.ready_verifiers()):
            # Checked before anything is downloaded.
            raise InvalidRequestError(
                "no ready verifier was started with --max-loras", reason="NO_LORA_VERIFIER"
            )
        try:
            async with asyncio.timeout(LOAD_SECONDS):
                adapter = await asyncio.wrap_future(
                    self._threads.submit(read_requested, name, path, self._model, self._lora_dir)
                )
        except TimeoutError:
            raise DeadlineExceededError(f"the adapter was not read within {LOAD_SECONDS:g} seconds") from None
        ready = self._members.ready_verifiers()
        try:
            verifiers_for(adapter, ready)
        except ForedraftError as error:
            raise InvalidRequestError(str(error), reason=error.reason) from None
        # Another call may have taken the name meanwhile.
        self._check_free(name, replace)
        _log.warning(
            "%s loaded the adapter %s from %s (%s)", _who(tenant), name, adapter.source, adapter.digest
        )
        await self._assign(name, adapter)
        return self._describe(adapter)

    async def unload(self, name: str, tenant: Tenant) -> None:
        if not self._models.find(name):
            raise ModelNotFoundError(f"no adapter is loaded as {name[:200]!r}", field="name")
        _log.warning("%s unloaded the adapter %s", _who(tenant), name)
        await self._assign(name, None)

    def describe_all(self, tenant: Tenant) -> list[adapters_pb2.Adapter]:
        return list(map(self._describe, self._models.adapters(None if tenant.admin else tenant)))

    def _check_free(self, name: str, replace: bool) -> None:
        if not replace and self._models.find(name):
            raise InvalidRequestError(
                f"replace must be true, since the adapter {name!r} has already been loaded",
                reason="ADAPTER_EXISTS",
                field="replace",
            )

    async def _assign(self, name: str, adapter: ServedAdapter | None) -> None:
        self._models.assign(name, adapter)
        await self._members.refresh()
        if not any(peer.answers for peer in self._members.peers):
            raise UnavailableError("no pod answers, so only this router has the change until one does")
        await asyncio.sleep(SPREAD_SECONDS)

    def _describe(self, adapter: ServedAdapter) -> adapters_pb2.Adapter:
        ready = (peer.description for peer in self._members.verifiers if not peer.problem)
        holders = sum(adapter.digest in one.adapter_digests for one in ready)
        return adapters_pb2.Adapter(
            name=adapter.name, path=adapter.path, digest=adapter.digest, rank=adapter.rank, verifiers=holders
        )


def _who(tenant: Tenant) -> str:
    return f"the tenant {tenant.name}" if tenant.name else "an operator"
