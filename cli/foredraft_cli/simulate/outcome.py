"""Scores one replay against the latency targets."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from foredraft_cli.simulate.cluster import Record
from foredraft_cli.simulate.costs import CostModel
from foredraft_router.scaling import ScalingSettings


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[max(0, math.ceil(share * len(values)) - 1)]


class Outcome:
    """A request's *delay* is its time to the first token, less what its prompt takes on an idle verifier.

    No number of pods shortens the latter, and in some traces it alone is far beyond any usual target.
    """

    def __init__(self, record: Record, costs: CostModel, targets: ScalingSettings) -> None:
        self.record = record
        requests = record.requests
        self.delays = [
            max(0.0, one.first_token_seconds - costs.verifier.read_seconds(0, one.arrival.prompt_tokens))
            for one in requests
        ]
        self.token_seconds = [one.token_seconds for one in requests]
        met = [
            delay <= targets.first_token_seconds and token <= targets.token_seconds
            for delay, token in zip(self.delays, self.token_seconds, strict=True)
        ]
        self.within_target = sum(met) / len(met)

        minutes = [int(one.arrival.at // 60) for one in requests]
        tokens: Counter[int] = Counter()
        for minute, one in zip(minutes, requests, strict=True):
            tokens[minute] += one.arrival.prompt_tokens + one.arrival.output_tokens
        busiest = tokens.most_common(1)[0][0]
        at_peak = [ok for minute, ok in zip(minutes, met, strict=True) if minute == busiest]
        self.within_target_at_peak = sum(at_peak) / len(at_peak)

        hours = [
            (one, (later.at - one.at) / 3600) for one, later in itertools.pairwise(record.replica_counts)
        ]
        self.verifier_gpu_hours = costs.verifier.gpus * sum(one.verifiers * span for one, span in hours)
        self.drafter_gpu_hours = costs.drafter.gpus * sum(one.drafters * span for one, span in hours)
        self.gpu_hours = self.verifier_gpu_hours + self.drafter_gpu_hours
        prompt_tokens = sum(one.arrival.prompt_tokens for one in requests)
        self.cached_share = sum(one.cached_tokens for one in requests) / prompt_tokens
