"""The cluster secret, which authenticates whatever passes through Redis."""

import hmac
import struct

from foredraft.errors import SetupError

_MIN_BYTES = 16
# A sealed value: this header, then the payload.
_HEADER = struct.Struct("<4sI32s")
_MAGIC = b"FDRF"


class ClusterSecret:
    def __init__(self, secret: bytes) -> None:
        if len(secret) < _MIN_BYTES:
            raise SetupError(f"the cluster secret needs at least {_MIN_BYTES} characters")
        self._secret = secret

    def _sign(self, *fields: bytes | memoryview) -> bytes:
        signature = hmac.new(self._secret, digestmod="sha256")
        for field in fields:
            signature.update(struct.pack("<Q", len(field)))
            signature.update(field)
        return signature.digest()

    def disguise(self, key: bytes) -> str:
        """A name for `key` from which Redis cannot confirm a guess at a prompt."""
        return self._sign(b"name", key).hex()

    def seal(self, name: str, version: int, payload: bytes | memoryview) -> bytes:
        signature = self._sign(b"value", name.encode(), str(version).encode(), payload)
        return b"".join((_HEADER.pack(_MAGIC, version, signature), payload))

    def unseal(self, name: str, version: int, value: object) -> memoryview | None:
        """Returns the payload only if a holder of the secret sealed it for this name and version."""
        if not isinstance(value, bytes) or len(value) < _HEADER.size:
            return None
        payload = memoryview(value)[_HEADER.size :]
        signature = self._sign(b"value", name.encode(), str(version).encode(), payload)
        genuine = hmac.compare_digest(value[: _HEADER.size], _HEADER.pack(_MAGIC, version, signature))
        return payload if genuine else None
