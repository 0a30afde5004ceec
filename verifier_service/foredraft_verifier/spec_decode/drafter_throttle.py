"""Bounds what a draft model can cost, however slow or wrong it is."""

# A drafter may lose this share of all tokens, so that one that was written off is tried again.
_ALLOWANCE = 0.01
# In tokens for each request, so that a debt run up by a large batch is no burden for a small one.
_HIGHEST_BALANCE = 16.0
_REOPENING_BALANCE = 1.5


class DrafterThrottle:
    """The tokens that the draft model brought, less those that waiting for it cost. Open while in credit."""

    def __init__(self) -> None:
        self.is_enabled = True
        self._balance = _HIGHEST_BALANCE / 2

    def record_step(self, step_tokens: float, profit: float) -> None:
        self._balance = min(_HIGHEST_BALANCE, self._balance + profit + _ALLOWANCE * step_tokens)
        self.is_enabled = self._balance > (0 if self.is_enabled else _REOPENING_BALANCE)
