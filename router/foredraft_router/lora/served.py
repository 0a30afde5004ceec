"""An adapter under its name, and what it asks of a verifier."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.errors import InvalidRequestError, UnavailableError
from foredraft_router.routing.peer import Peer

# Without "=", so that any name can be given to --lora.
_NAME = re.compile(r"[!-<>-~]{1,200}")


@dataclass(frozen=True)
class ServedAdapter:
    """One version. A request keeps it to the end, whatever becomes of the name.

    `path` is as the operator gave it, and `source` is where verifiers find the files.
    """

    name: str
    path: str
    source: str
    digest: str
    rank: int


def check_name(name: str, model_names: Sequence[str]) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"an adapter's name needs 1 to 200 printable ASCII characters, without spaces or '=', got "
            f"{name[:200]!r}",
            field="name",
        )
    if name in model_names:
        raise InvalidRequestError(
            f"{name!r} is a name of the model itself, so no adapter can have it", field="name"
        )


def stream_fingerprint(verifier: Peer, adapter: ServedAdapter | None) -> str:
    """The one that clients see, and resume by."""
    if not adapter:
        return verifier.fingerprint
    both = hashlib.sha256(f"foredraft adapter fingerprint 1 {verifier.fingerprint} {adapter.digest}".encode())
    return both.hexdigest()[: len(verifier.fingerprint)]


def can_apply(verifier: Peer, adapter: ServedAdapter | None) -> bool:
    description = verifier.description
    return not adapter or (description.max_loras > 0 and description.max_lora_rank >= adapter.rank)


def verifiers_for(adapter: ServedAdapter | None, ready: Sequence[Peer]) -> list[Peer]:
    """There is at least one."""
    able = [peer for peer in ready if can_apply(peer, adapter)]
    if able or not adapter:
        return able
    if ranks := [peer.description.max_lora_rank for peer in ready if peer.description.max_loras]:
        cause = f"has rank {adapter.rank}, and the verifiers' --max-lora-rank is at most {max(ranks)}"
    else:
        cause = "needs a verifier that was started with --max-loras, and none is ready"
    raise UnavailableError(f"the adapter {adapter.name!r} {cause}", reason="NO_LORA_VERIFIER")
