"""Pauses drafting that costs more time than it saves, and retries it for a small share of the time."""

import math

# In tokens for each request, so that what a large batch lost does not count against a small one.
_HIGHEST_BALANCE = 16.0
_FIRST_PAUSE_SECONDS = 0.25


class Throttle:
    """Keeps the balance of the tokens gained and the tokens that the time spent would have given.

    A retry also has costs that no step shows, such as a drafter's catching up. So a pause has a least length,
    which doubles with each retry that fails.
    """

    def __init__(self, *, balance: float, allowance: float, resume_at: float, longest_pause: float) -> None:
        """`allowance` is the share of all tokens that may be lost, which is what pays for the retries."""
        self.is_enabled = True
        self.resume_at = resume_at
        self._balance = balance
        self._allowance = allowance
        self._longest_pause = longest_pause
        self._next_pause, self._pause_left = _FIRST_PAUSE_SECONDS, 0.0

    def pass_time(self, seconds: float) -> None:
        self._pause_left -= seconds

    def record_step(self, step_tokens: float, gain: float, requests: int = 1) -> None:
        if self.is_enabled and not gain:
            # Nothing was tried, so no allowance is saved up for a later burst of losses.
            return
        # A large batch's gain is less noisy, so it needs fewer steps to tell.
        highest = _HIGHEST_BALANCE / min(4, math.sqrt(requests)) if self.is_enabled else self.resume_at
        self._balance = min(highest, self._balance + gain + self._allowance * step_tokens)
        if not self.is_enabled:
            self.is_enabled = self._balance >= self.resume_at and self._pause_left <= 0
        elif self._balance <= 0:
            self.is_enabled, self._pause_left = False, self._next_pause
            self._next_pause = min(2 * self._next_pause, self._longest_pause)
        elif gain > 0 and self._balance > self.resume_at + 1:
            self._next_pause = _FIRST_PAUSE_SECONDS
