"""How many verifiers a load needs. No signal includes the wait for drafters."""

import itertools

from foredraft_router.scaling.history import History
from foredraft_router.scaling.settings import ScalingSettings
from foredraft_router.scaling.state import Need

# A target that pods would miss even at this utilization is not one that more pods can meet.
_MIN_UTILIZATION = 0.15


def verifier_need(history: History, settings: ScalingSettings, desired: int) -> Need:
    batch_slots, kv = history.mean("batch_slots_wanted"), history.mean("kv_wanted")
    return max(
        _for_work(history, settings),
        _for_bursts(history, settings, desired),
        _for_token_time(history, settings),
        Need(
            batch_slots / settings.utilization,
            f"{history.mean('requests'):.0f} requests fill {batch_slots:.1f} batches",
        ),
        Need(kv / settings.kv_utilization, f"requests want the KV cache of {kv:.1f} pods"),
    )


def _for_work(history: History, settings: ScalingSettings) -> Need:
    """Enough for the present rate, and to clear a standing backlog while a new pod would load."""
    rate, backlog = history.total("work_seconds") / history.seconds, history.mean("backlog_tokens")
    clearing = max(settings.first_token_seconds, settings.loading_seconds)
    return Need(
        rate / settings.utilization + backlog * history.ratio("work_seconds", "rows") / clearing,
        f"the work fills {rate:.1f} pods and {backlog:,.0f} tokens wait",
    )


def _for_bursts(history: History, settings: ScalingSettings, desired: int) -> Need:
    """Enough to finish the work of any recent burst within the first-token target after its end.

    New pods come too late for this burst. They are for the next one. So a burst that the pool copes with
    keeps its pods, and only one that it lower_bound does not cope with adds any.
    """
    row_seconds, target = history.ratio("work_seconds", "rows"), settings.first_token_seconds
    pods = lower_bound = arrived = seconds = worst_arrived = worst_seconds = 0.0
    for sample, before in itertools.pairwise(reversed(history.samples)):
        arrived += sample.added.work_seconds + (sample.backlog_tokens - before.backlog_tokens) * row_seconds
        seconds += sample.seconds
        lower_bound = max(lower_bound, arrived / (seconds + target))
        # A burst begins anywhere within its first sample, and would look milder the rarer samples are.
        if (needed := arrived / (seconds - sample.seconds / 2 + target)) > pods:
            pods, worst_arrived, worst_seconds = needed, arrived, seconds
    return Need(
        pods / settings.utilization if lower_bound > desired else min(desired, pods / settings.utilization),
        f"{worst_arrived:.1f} s of work arrived within {worst_seconds:.0f} s, for a first-token target of "
        f"{target:g} s",
    )


def _for_token_time(history: History, settings: ScalingSettings) -> Need:
    """Where work takes the share u of the time, steps take 1 / (1 - u) times as long as with none."""
    token_seconds = history.ratio("turn_seconds", "turn_tokens")
    unloaded = token_seconds * (1 - history.ratio("work_seconds", "step_seconds"))
    allowed = 1 - unloaded / settings.token_seconds
    rate = history.total("work_seconds") / history.seconds
    return Need(
        rate / allowed if allowed >= _MIN_UTILIZATION else 0.0,
        f"a token takes {token_seconds * 1000:.0f} ms for a target of {settings.token_seconds * 1000:g} ms",
    )
