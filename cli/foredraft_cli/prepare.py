"""`foredraft prepare`, which the chart runs as a Job."""

from typing import Annotated

import typer

from foredraft.model_files import locate
from foredraft_cli import flags

_SECRET_KEYS = ("cluster-secret", "redis-password")


def prepare(
    model: flags.Model,
    namespace: flags.Namespace,
    deployment: Annotated[str, typer.Option(metavar="NAME", help="The key under which to pin the commit.")],
    revision: flags.Revision = None,
    secret: Annotated[str | None, typer.Option(metavar="NAME", help="The Secret to fill.")] = None,
    config_map: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where to pin MODEL's commit.")
    ] = None,
) -> None:
    """Make a Helm release's secrets and pin its model's commit, unless that has been done."""
    from foredraft_router.kubernetes.api import Api
    from foredraft_router.kubernetes.write_once import fill_secret, pin

    api = Api(namespace)
    if secret:
        fill_secret(api, secret, _SECRET_KEYS)
        print(f"the Secret {secret} is filled")
    if config_map:
        # A snapshot's folder is named after its commit.
        commit = pin(
            api, config_map, deployment, lambda: locate(model, weights=False, revision=revision).name
        )
        print(f"{model} is pinned to {commit}")
