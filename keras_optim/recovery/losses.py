"""Tells a loss that has blown up from one that is merely noisy."""

import collections
import math
import statistics

#: The loss has blown up if a single batch exceeds this multiple of the highest trusted loss.
_JUMP_FACTOR = 100.0
#: It has also blown up if this many batches in a row exceed this multiple of the initial loss.
_IN_A_ROW, _RISE_FACTOR = 5, 10.0


def _raised(loss: float, factor: float, spread: float) -> float:
    """`factor` times the loss, generalised so that it also raises a loss that is negative or 0."""
    return loss + (factor - 1) * max(abs(loss), spread)


class LossWatch:
    """Watches each batch's loss for a NaN, a sudden jump or a lasting rise.

    `may_rise` turns the last check off, for models such as GANs whose loss rises in healthy runs.
    """

    def __init__(self, may_rise: bool) -> None:
        self._may_rise = may_rise
        self._first: list[float] = []
        self._latest: collections.deque[float] = collections.deque(maxlen=_IN_A_ROW)
        #: The [lowest, highest] loss up to the good copy, and the same since the last rollback.
        self._trusted, self._since = [math.inf, -math.inf], [math.inf, -math.inf]

    def trouble(self, loss: float) -> str | None:
        """Takes the next batch's loss, and says what is wrong with it, if anything."""
        if not math.isfinite(loss):
            return f"the loss became {loss}"
        if not self._first:
            self._first, self._trusted = [loss], [loss, loss]
        lowest, highest = self._trusted
        if loss > _raised(highest, _JUMP_FACTOR, highest - lowest) and (highest or lowest):
            return f"the loss jumped to {loss:.3g}"
        self._latest.append(loss)
        self._since = [min(self._since[0], loss), max(self._since[1], loss)]
        is_lasting = len(self._latest) == _IN_A_ROW and not self._may_rise
        if is_lasting and min(self._latest) > self._limit(_RISE_FACTOR):
            return f"the loss rose to {loss:.3g}, from {self._first[0]:.3g} at the start"
        return None

    def _limit(self, factor: float) -> float:
        start = statistics.fmean(self._first)
        return _raised(start, factor, start - self._trusted[0]) if start else math.inf

    @property
    def has_risen(self) -> bool:
        """Whether the last few losses are well above the initial loss, short of a blow-up."""
        latest = list(self._latest)[-3:]
        return bool(latest) and not self._may_rise and min(latest) > self._limit(3.0)

    def trust(self) -> None:
        """Accept the losses so far as normal, because a good copy has been made after them."""
        if len(self._first) == 1:
            self._first += self._latest
        self._trusted = [
            min(self._trusted[0], self._since[0]),
            max(self._trusted[1], self._since[1]),
        ]

    def go_back(self) -> None:
        self._latest.clear()
        self._since = [math.inf, -math.inf]
