"""A range of values to tune an option over."""

import dataclasses
import math
import numbers

from keras_optim.studies.errors import StudyError


@dataclasses.dataclass(frozen=True)
class Range:
    low: float
    high: float
    #: "linear", "log", "near 1" (the log of the distance from 1), or "powers of 2".
    scale: str = "linear"
    is_whole: bool = False

    def position(self, value: float) -> float:
        """Where the value lies on the scale that is searched."""
        if self.scale == "near 1":
            return -math.log2(1 - value)
        return value if self.scale == "linear" else math.log2(value)

    def value(self, position: float) -> float:
        """The inverse of `position`, rounded to what a person would type."""
        if self.scale == "powers of 2":
            lowest, highest = math.ceil(math.log2(self.low)), math.floor(math.log2(self.high))
            return 2 ** min(max(round(position), lowest), highest)
        if self.scale == "near 1":
            value = round(1 - float(f"{2**-position:.2g}"), 12)
        elif self.scale == "log":
            value = float(f"{2**position:.3g}")
        else:
            value = round(position, 2 - math.floor(math.log10(self.high - self.low)))
        value = min(max(value, self.low), self.high)
        return round(value) if self.is_whole else float(value)

    def suiting(self, option: str, is_whole: bool) -> "Range":
        """The same range on the scale that suits the option."""
        is_wide = self.high >= 4 * self.low > 0
        if option == "batch_size" and is_wide:
            scale = "powers of 2"
        elif option.startswith(("beta", "rho")) or option.endswith("momentum"):
            scale = "near 1" if self.high < 1 else "linear"
        else:
            scale = "log" if is_wide else "linear"
        return Range(self.low, self.high, scale, is_whole)


def between(low: float, high: float) -> Range:
    """For `tune`: any value from `low` to `high`, both included."""
    if not all(isinstance(end, numbers.Real) and math.isfinite(end) for end in (low, high)):
        raise StudyError(f"A range needs two finite numbers, not {low!r} and {high!r}.")
    if low >= high:
        raise StudyError(f"A range goes from low to high, but {low:g} is not below {high:g}.")
    low, high = (int(x) if isinstance(x, numbers.Integral) else float(x) for x in (low, high))
    return Range(low, high)
