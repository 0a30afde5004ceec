"""Replays a trace under the autoscaler, and under the alternatives to it."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from foredraft.errors import SetupError
from foredraft_cli.simulate.cluster import Cluster, Setup
from foredraft_cli.simulate.costs import CostModel
from foredraft_cli.simulate.hpa import Hpa
from foredraft_cli.simulate.outcome import Outcome
from foredraft_cli.simulate.trace import Arrival
from foredraft_router.scaling import Policy, ScalingSettings

AUTOSCALER, PEAK_FLEET = "autoscaler", "fleet sized for the peak"
GOAL = 0.99
_VERIFIERS_PER_DRAFTER = 2


class Comparison:
    def __init__(self, trace: Sequence[Arrival], costs: CostModel, settings: ScalingSettings) -> None:
        longest = max(one.prompt_tokens + one.output_tokens for one in trace)
        if longest > costs.verifier.kv_tokens:
            raise SetupError(
                f"the trace has a request of {longest} tokens, and the cost model's verifier.kv_tokens is "
                f"{costs.verifier.kv_tokens}"
            )
        self._trace, self._costs, self._settings = trace, costs, settings
        self._fixed = functools.cache(lambda verifiers: self._replay(self._fixed_setup(verifiers)))

    def peak_verifiers(self) -> int:
        """The fewest with which a fixed fleet meets the goal, in the busiest minute too."""
        return self._fewest(lambda one: min(one.within_target, one.within_target_at_peak) >= GOAL)

    def autoscaled(self, start: int, *, round_robin: bool = False, colocated: bool = False) -> Outcome:
        policy = Policy(replace(self._settings, drafters=None) if colocated else self._settings)
        drafters = 0 if colocated else self._drafters_for(start)
        return self._replay(Setup(start, drafters, policy.decide, round_robin, colocated))

    def under_hpa(self, start: int, requests_per_verifier: float) -> Outcome:
        hpa = Hpa(self._settings.verifiers, requests_per_verifier, self._drafters_for)
        return self._replay(replace(self._fixed_setup(start), scaler=hpa.decide))

    def baselines(self, start: int, hpa_targets: Sequence[float]) -> Iterator[tuple[str, Outcome]]:
        yield PEAK_FLEET, self._fixed(self.peak_verifiers())
        yield (
            f"least fixed fleet for {GOAL:.0%}",
            self._fixed(self._fewest(lambda one: one.within_target >= GOAL)),
        )
        for target in hpa_targets:
            yield f"HPA, requests a pod: {target:g}", self.under_hpa(start, target)
        yield "round-robin routing", self.autoscaled(start, round_robin=True)
        yield "colocated drafters", self.autoscaled(start, colocated=True)

    def _fewest(self, is_enough: Callable[[Outcome], bool]) -> int:
        """By doubling and then halving. The maximum, if even that is too few."""
        bounds = self._settings.verifiers
        too_few, enough = bounds.minimum - 1, bounds.minimum
        while not is_enough(self._fixed(enough)):
            if enough == bounds.maximum:
                return enough
            too_few, enough = enough, min(bounds.maximum, 2 * enough)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if is_enough(self._fixed(middle)) else (middle, enough)
        return enough

    def _drafters_for(self, verifiers: int) -> int:
        bounds = self._settings.drafters
        return bounds.clamp(math.ceil(verifiers / _VERIFIERS_PER_DRAFTER)) if bounds else 0

    def _fixed_setup(self, verifiers: int) -> Setup:
        return Setup(verifiers, self._drafters_for(verifiers))

    def _replay(self, setup: Setup) -> Outcome:
        return Outcome(Cluster(self._costs, setup).replay(self._trace), self._costs, self._settings)
