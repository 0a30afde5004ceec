"""A request on its way through a simulated cluster."""

import math
from dataclasses import dataclass

from foredraft_cli.simulate.drafter import Drafter
from foredraft_cli.simulate.trace import Arrival


@dataclass(eq=False, slots=True)
class Request:
    arrival: Arrival
    # Prompt tokens still to compute.
    unread: int
    drafter: Drafter | None = None
    # When the drafter has read the prompt. None until it has been told of it.
    drafter_ready_at: float | None = None
    cached_tokens: int = 0
    # Not whole, since a step gains the expected number of tokens.
    generated: float = 0.0
    first_token_at: float = math.inf
    ended_at: float = math.inf

    @property
    def first_token_seconds(self) -> float:
        return self.first_token_at - self.arrival.at

    @property
    def token_seconds(self) -> float:
        """The mean time of the tokens after the first."""
        return (self.ended_at - self.first_token_at) / max(1, self.arrival.output_tokens - 1)

    def assign(self, drafter: Drafter | None) -> None:
        if self.drafter:
            self.drafter.peer.assigned -= 1
        if drafter:
            drafter.peer.assigned += 1
        self.drafter, self.drafter_ready_at = drafter, None
