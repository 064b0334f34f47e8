"""Interleaved timing, so that a slow moment of the machine hits every contender alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable

#: The lines of the tables so far.
printed: list[str] = []


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def race(
    contenders: dict[str, Callable[[], object]], rounds: int = 15, burst: int = 1
) -> dict[str, float]:
    """Each contender's median time, after a round of warm-up.

    A turn is `burst` calls, so that short ones aren't timed only on caches that a rival emptied.
    A contender must return only when its work is done.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(1 + rounds):
        start = turn % len(names)
        for name in names[start:] + names[:start]:
            times[name] += [seconds(contenders[name]) for _ in range(burst)]
    return {name: statistics.median(each[burst:]) for name, each in times.items()}


def table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    _say(f"\n**{title}**\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        _say("| " + " | ".join(row) + " |")


def _say(line: str) -> None:
    printed.append(line)
    print(line, flush=True)


def ratio(ours: float, peer: float) -> str:
    return f"{ours / peer:.2f}" if ours > 0.02 * peer else f"{ours / peer:.1g}"


def milliseconds(time: float) -> str:
    return f"{time * 1e3:.3g} ms"
