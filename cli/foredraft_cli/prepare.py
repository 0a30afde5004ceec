"""`foredraft prepare`, which the chart runs as a Job."""

from functools import partial
from typing import Annotated

import typer

from foredraft_cli import flags
from foredraft_common.model_files import locate

_SECRET_KEYS = ("cluster-secret", "redis-password")


def _commit(model: str, revision: str | None) -> str:
    # A snapshot's folder is named after its commit.
    return locate(model, weights=False, revision=revision).name


def prepare(
    model: flags.Model,
    namespace: flags.Namespace,
    deployment: Annotated[str, typer.Option(metavar="NAME", help="The key under which to pin the commit.")],
    revision: flags.Revision = None,
    secret: Annotated[str | None, typer.Option(metavar="NAME", help="The Secret to fill.")] = None,
    api_key_secret: Annotated[
        str | None, typer.Option(metavar="NAME", help="The Secret to put an API key in.")
    ] = None,
    config_map: Annotated[str | None, typer.Option(metavar="NAME", help="Where to pin commits.")] = None,
    draft: Annotated[str | None, typer.Option(metavar="MODEL", help="A draft model to pin too.")] = None,
    draft_revision: flags.DraftRevision = None,
    draft_key: Annotated[str, typer.Option(metavar="NAME", help="The key for its commit.")] = "draft",
) -> None:
    """Make a Helm release's secrets and pin its models' commits, unless that has been done."""
    from foredraft_router.kubernetes.api import Api
    from foredraft_router.kubernetes.write_once import fill_secret, make_api_key, pin

    api = Api(namespace)
    if secret:
        fill_secret(api, secret, _SECRET_KEYS)
        print(f"the Secret {secret} is filled")
    if api_key_secret:
        make_api_key(api, api_key_secret)
        print(f"the Secret {api_key_secret} holds an API key")
    if config_map:
        for name, wanted, key in ((model, revision, deployment), (draft, draft_revision, draft_key)):
            if name and not name.startswith("/"):
                print(f"{name} is pinned to {pin(api, config_map, key, partial(_commit, name, wanted))}")
