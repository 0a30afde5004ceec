"""Bounds what a draft model can cost, however slow or wrong it is."""

# A drafter may cost this share of all tokens, so that a paused one is retried.
_RETRY_SHARE = 0.01
# In tokens per request, so that the losses of a large batch do not pause drafting for a small one.
_MAX_BALANCE = 16.0
_RESUME_BALANCE = 1.5


class DrafterThrottle:
    """Pauses a drafter whose balance, the tokens gained less those lost in waiting for it, is used up."""

    def __init__(self) -> None:
        self.is_enabled = True
        self._balance = _MAX_BALANCE / 2

    def record_step(self, step_tokens: float, profit: float) -> None:
        self._balance = min(_MAX_BALANCE, self._balance + profit + _RETRY_SHARE * step_tokens)
        self.is_enabled = self._balance > (0 if self.is_enabled else _RESUME_BALANCE)
