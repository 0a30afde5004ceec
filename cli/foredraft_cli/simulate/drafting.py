"""How deep a simulated verifier drafts. Like the real controller, it aims for the most tokens a second."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft_cli.simulate.costs import CostModel
from foredraft_cli.simulate.drafter import Drafter
from foredraft_cli.simulate.request import Request

_MAX_DEPTH = 8


@dataclass(slots=True)
class Drafts:
    """For one step: chains of `depth` tokens for `requests`, each expected to gain `gain` more tokens."""

    requests: Sequence[Request] = ()
    depth: int = 0
    gain: float = 0.0
    wait: float = 0.0
    # For each drafter: its requests, and their rows' time in one of its steps.
    shares: dict[Drafter, tuple[int, float]] = field(default_factory=dict)


def plan_drafts(
    costs: CostModel,
    colocated: bool,
    decoding: Sequence[Request],
    plain_seconds: float,
    spare_rows: int,
    now: float,
) -> Drafts:
    step = costs.colocated_step_seconds if colocated else costs.drafter.step_seconds
    requests, total = [], 0.0
    shares: dict[Drafter, tuple[int, float]] = {}
    for request in decoding[:spare_rows]:
        if colocated or (request.drafter_ready_at is not None and request.drafter_ready_at <= now):
            seconds = step.row + step.output + step.read * (request.arrival.prompt_tokens + request.generated)
            requests.append(request)
            total += seconds
            if request.drafter:
                count, before = shares.get(request.drafter, (0, 0.0))
                shares[request.drafter] = count + 1, before + seconds
    best, best_rate = Drafts(), len(decoding) / plain_seconds
    if not requests:
        return best

    # The verifier waits for the slowest of its drafters, which first ends the step that it is in.
    waits = ((step.fixed + seconds) / (1 - drafter.crowding) for drafter, (_, seconds) in shares.items())
    level_seconds, lead = max(waits, default=step.fixed + total), 0.0 if colocated else step.fixed / 2
    verifier, gain = costs.verifier.step_seconds, 0.0
    for depth in range(1, min(_MAX_DEPTH, spare_rows // len(requests)) + 1):
        gain += costs.acceptance**depth
        wait, rows = lead + depth * level_seconds, depth * len(requests)
        rate = (len(decoding) + gain * len(requests)) / (
            plain_seconds + wait + rows * (verifier.row + verifier.output)
        )
        # A drafter gets the time of one plain step.
        if rate <= best_rate or wait > plain_seconds:
            break
        best, best_rate = Drafts(requests, depth, gain, wait, shares), rate
    return best
