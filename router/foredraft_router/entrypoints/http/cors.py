"""Which web pages may read the router's answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.errors import SetupError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/*A-Z]+")


@dataclass(frozen=True)
class Cors:
    origins: Sequence[str]
    methods: Sequence[str] = ("*",)
    headers: Sequence[str] = ("*",)
    credentials: bool = False

    def __post_init__(self) -> None:
        for origin in self.origins:
            # Browsers send exactly this form, so any other would never match.
            if not _ORIGIN.fullmatch(origin):
                raise SetupError(
                    f"--allowed-origins takes * or SCHEME://HOST[:PORT], in lower case and without a path, "
                    f"got {origin!r}"
                )
        if self.credentials and "*" in self.origins:
            raise SetupError("--allow-credentials needs --allowed-origins to name each origin, not *")
