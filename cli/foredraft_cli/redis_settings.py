"""Turns the flags about Redis into settings, and finds the cluster secret."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from foredraft.errors import SetupError
from foredraft_cli.flags import NO_REDIS
from foredraft_common.secret import ClusterSecret
from foredraft_common.settings import RedisSettings

SECRET_VARIABLE = "FOREDRAFT_CLUSTER_SECRET"


def _own_secret_file() -> Path:
    """Made at first use, so that one user's processes on one machine need no setting up."""
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "foredraft", "cluster-secret")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            # Of processes that start together, one wins, and none reads half a secret.
            with suppress(FileExistsError):
                os.link(draft.name, path)
    return path


def _read_secret(file: Path | None) -> bytes:
    if not file and SECRET_VARIABLE in os.environ:
        return os.fsencode(os.environ[SECRET_VARIABLE]).strip()
    try:
        return (file or _own_secret_file()).read_bytes().strip()
    except (OSError, RuntimeError) as error:
        raise SetupError(
            f"Redis needs a cluster secret, from --secret-file or {SECRET_VARIABLE}: {error}"
        ) from error


def redis_settings(url: str | None, secret_file: Path | None, deployment: str | None) -> RedisSettings | None:
    if not url or url == NO_REDIS:
        if deployment is not None:
            raise SetupError("--deployment needs --redis URL, which is where processes find each other")
        return None
    # Imported late, so that commands without Redis start fast.
    from foredraft_common.membership import check_deployment
    from foredraft_common.redis_link import connect

    connect(url).close()
    if deployment is not None:
        check_deployment(deployment)
    return RedisSettings(url, ClusterSecret(_read_secret(secret_file)), deployment or "")
