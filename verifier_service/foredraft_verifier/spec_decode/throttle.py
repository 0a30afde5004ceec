"""Pauses drafting that costs more time than it saves, and retries it for a small share of the time."""

import math

# In tokens for each request, so that what a large batch lost does not count against a small one.
_HIGHEST_BALANCE = 16.0


class Throttle:
    """Keeps the balance of the tokens gained and the tokens that the time spent would have given."""

    def __init__(self, *, balance: float, allowance: float, resume_at: float) -> None:
        """`allowance` is the share of all tokens that may be lost, which is what pays for the retries."""
        self.is_enabled = True
        self._balance = balance
        self._allowance = allowance
        self.resume_at = resume_at

    def record_step(self, step_tokens: float, gain: float, requests: int = 1) -> None:
        # A large batch's gain is less noisy, so it needs fewer steps to tell.
        self._balance = min(
            _HIGHEST_BALANCE / min(4, math.sqrt(requests)),
            self._balance + gain + self._allowance * step_tokens,
        )
        self.is_enabled = self._balance > (0 if self.is_enabled else self.resume_at)
