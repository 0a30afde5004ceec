"""KV blocks in Redis: one authenticated, expiring value for each, holding every rank's shard."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from foredraft_common.redis_link import RedisLink
from foredraft_kv.streams import to_host

# In the names too, so that releases with different formats leave each other's values alone.
FORMAT_VERSION = 1
EXPIRY_SECONDS = 3600


class RedisTier:
    """Any thread may use it. Whatever goes wrong in Redis is a miss."""

    def __init__(self, link: RedisLink, block_bytes: int) -> None:
        self.link = link
        self._block_bytes = block_bytes

    def name(self, key: bytes) -> str:
        return f"foredraft:kv:{FORMAT_VERSION}:{self.link.secret.disguise(key)}"

    def read(self, keys: Sequence[bytes]) -> torch.Tensor:
        """Returns the blocks of as many of the keys, from the first, as it can."""
        names = [self.name(key) for key in keys]
        values: Any = self.link.call(lambda client: client.mget(names))
        rows = []
        for name, value in zip(names, values or (), strict=False):
            if value is None:
                break
            payload = self.link.secret.unseal(name, FORMAT_VERSION, value)
            if payload is None or len(payload) != self._block_bytes:
                self._discard(name)
                break
            rows.append(np.frombuffer(payload, np.uint8))
        return torch.from_numpy(np.stack(rows) if rows else np.empty((0, self._block_bytes), np.uint8))

    def find(self, keys: Sequence[bytes]) -> list[bool]:
        def commands(client: Any) -> list[bool]:
            batch = client.pipeline(transaction=False)
            for key in keys:
                batch.exists(self.name(key))
            return list(map(bool, batch.execute()))

        return self.link.call(commands) or [False] * len(keys)

    def refresh_ttl(self, keys: Sequence[bytes]) -> list[bytes]:
        """Restarts the expiry of the keys that Redis has, and returns those that it lacks."""

        def commands(client: Any) -> list[bytes]:
            batch = client.pipeline(transaction=False)
            for key in keys:
                batch.expire(self.name(key), EXPIRY_SECONDS)
            return [key for key, found in zip(keys, batch.execute(), strict=True) if not found]

        return self.link.call(commands) or []

    def write(self, keys: Sequence[bytes], data: torch.Tensor) -> bool:
        def commands(client: Any) -> bool:
            batch = client.pipeline(transaction=False)
            for name, row in zip(map(self.name, keys), to_host(data).numpy(), strict=True):
                batch.set(name, self.link.secret.seal(name, FORMAT_VERSION, row.data), ex=EXPIRY_SECONDS)
            return all(batch.execute())

        return bool(self.link.call(commands))

    def _discard(self, name: str) -> None:
        """Deletes a bad value, so that a good one can be written."""
        self.link.complain("bad_value", "ignoring a value in Redis that is corrupt or forged")
        self.link.call(lambda client: client.unlink(name))
