"""Maps a proposer's confidences to observed acceptance probabilities."""

from foredraft_engine.proposer import interpolate

_KNOTS = 17
# The identity curve counts as this many observations.
_PRIOR_WEIGHT = 3.0
# Roughly how many observations each knot remembers.
_MEMORY = 200.0


class Calibration:
    """A piecewise linear curve that starts as the identity and follows recent outcomes."""

    def __init__(self) -> None:
        self.knots = [knot / (_KNOTS - 1) for knot in range(_KNOTS)]
        self._weights = [_PRIOR_WEIGHT] * _KNOTS

    def prob(self, confidence: float) -> float:
        return interpolate(self.knots, confidence)

    def observe(self, confidence: float, accepted: bool) -> None:
        position = confidence * (_KNOTS - 1)
        below = min(int(position), _KNOTS - 2)
        error = accepted - self.prob(confidence)
        for knot, share in ((below, below + 1 - position), (below + 1, position - below)):
            self._weights[knot] = min(self._weights[knot] + share, _MEMORY)
            self.knots[knot] = min(1.0, max(0.0, self.knots[knot] + error * share / self._weights[knot]))
