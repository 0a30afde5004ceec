"""A connection to Redis that nobody waits on for long."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlsplit

import redis
from prometheus_client import CollectorRegistry, Counter, Gauge
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError
from redis.retry import Retry

from foredraft.errors import SetupError
from foredraft_common.secret import ClusterSecret

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_SILENCE_SECONDS = 1.0
_PROBE_SECONDS = 0.5


def _is_misread(url: str) -> bool:
    """Whether a password ends the address early. Its first part would be called, or quoted, as a port."""
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        return True
    # An @ is in place in a socket's path and in an option's value.
    names = [option.partition("=")[0] for option in parts.query.split("&")]
    return parts.scheme != "unix" and any("@" in part for part in (parts.path, parts.fragment, *names))


def connect(url: str) -> redis.Redis:
    """Checks the URL. The first command opens the connection."""
    if _is_misread(url):
        raise SetupError(
            "the Redis URL is not usable: check its host and port, and percent-encode its user and password"
        )
    try:
        client: redis.Redis = redis.Redis.from_url(
            url,
            socket_timeout=_SILENCE_SECONDS,
            socket_connect_timeout=_SILENCE_SECONDS,
            socket_read_size=1 << 20,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        )
        client.connection_pool.make_connection()
    except (ValueError, TypeError, redis.RedisError) as error:
        # Not the URL itself: it may hold a password.
        raise SetupError(f"the Redis URL is not usable: {error}") from None
    return client


class RedisLink:
    """Any thread may use it. After a failure only a background probe calls Redis, until it answers."""

    def __init__(self, url: str, secret: ClusterSecret, registry: CollectorRegistry) -> None:
        self.secret = secret
        self._client = connect(url)
        self._lock = threading.Lock()
        self._up = True
        self._next_probe = 0.0
        self._complained: set[str] = set()
        self._faults = Counter(
            "foredraft_redis_faults", "Redis calls and values that failed.", ["kind"], registry=registry
        )
        up = Gauge("foredraft_redis_up", "Whether Redis answers.", registry=registry)
        up.set_function(lambda: self.is_up)

    @property
    def is_up(self) -> bool:
        with self._lock:
            if not self._up and time.monotonic() >= self._next_probe:
                self._next_probe = float("inf")
                threading.Thread(target=self._probe, name="redis probe", daemon=True).start()
            return self._up

    def call(self, commands: Callable[[redis.Redis], _Result]) -> _Result | None:
        """Returns None if Redis is down or refuses."""
        if not self.is_up:
            return None
        try:
            return commands(self._client)
        except redis.ResponseError as error:
            self.complain("refused", f"Redis refused a command: {error}")
            if isinstance(error, redis.ReadOnlyError):
                # After a failover the address leads to the new primary, and open connections to the old.
                self._client.connection_pool.disconnect(inuse_connections=False)
        except (redis.RedisError, OSError) as error:
            self._faults.labels("unreachable").inc()
            with self._lock:
                was_up, self._up = self._up, False
            if was_up:
                _log.warning("going on without Redis: %s", error)
        return None

    def complain(self, kind: str, message: str) -> None:
        """Counts a fault, and logs the first of its kind."""
        self._faults.labels(kind).inc()
        if kind not in self._complained:
            self._complained.add(kind)
            _log.warning("%s", message)

    def close(self) -> None:
        self._client.close()

    def _probe(self) -> None:
        try:
            # A user that may not ping has been answered all the same.
            with suppress(NoPermissionError):
                self._client.ping()
        except (redis.RedisError, OSError):
            pass
        else:
            self._up = True
            _log.info("Redis answers again")
        finally:
            self._next_probe = time.monotonic() + _PROBE_SECONDS
