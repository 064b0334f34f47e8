"""Finding a learning rate: a sweep of rising rates (Smith, 2017), and then a few short trials."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_optim import checks, extras
from keras_optim.interop import keras_internals

#: The sweep stops when the loss exceeds its starting value by this many times its range so far.
_BLOW_UP = 2.0
#: Batch losses are averaged over about this share of a decade of rates on each side.
_SMOOTHING = 0.25
#: The trials start this many times below the rate at which the sweep's loss was lowest.
_MARGIN = 10.0
#: The most times that the trials double or halve the rate.
_MOST_DOUBLINGS = 6
#: A whole run does best at about this share of the rate that is best in a short trial.
_FOR_A_WHOLE_RUN = 0.55
#: Every trial trains on the same cached batches. The cache holds at most this many elements.
_MOST_KEPT = 2**27


@dataclasses.dataclass(frozen=True)
class RateSweep:
    """The learning rate and training loss at each step of the sweep, and the suggested rate."""

    rates: np.ndarray
    losses: np.ndarray
    smoothed: np.ndarray
    suggestion: float

    def figure(self) -> Any:
        """A Matplotlib figure of the loss against the rate."""
        extras.require("The figure", "matplotlib")
        figure = importlib.import_module("matplotlib.figure").Figure((6.4, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(self.rates, self.losses, ".", color="#0072B2", alpha=0.35, label="each batch")
        axes.plot(self.rates, self.smoothed, color="#0072B2", label="smoothed")
        axes.axvline(self.suggestion, color="#D55E00", label=f"suggestion: {self.suggestion:g}")
        low, start = self.smoothed.min(), self.smoothed[0]
        axes.set(xscale="log", xlabel="learning rate", ylabel="training loss")
        axes.set_ylim(low - 0.2 * (start - low), start + 0.5 * (start - low))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower left")
        return figure

    def __repr__(self) -> str:
        return f"RateSweep(suggestion={self.suggestion:g}, from {len(self.rates)} steps)"


def find_learning_rate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    class_weight: dict[int, float] | None = None,
    batch_size: int | None = None,
    start_rate: float = 1e-7,
    end_rate: float = 100.0,
    steps: int = 150,
) -> RateSweep:
    """Suggest a learning rate.

    It trains with a rising rate until the loss blows up. That acts as a warm-up, which makes high
    rates look safer than they are. So a few short trials at constant rates then decide.

    It uses a fresh copy of the model's optimizer, without any schedule. The model, its optimizer
    and the random generators are left exactly as they were.

    Args:
        model: A compiled model.
        x, y, sample_weight, class_weight, batch_size: As for `fit`. The data may be repeated.
        start_rate, end_rate: The ends of the sweep.
        steps: The number of updates between them. A trial takes two thirds as many.
    """
    start_rate = checks.real("start_rate", start_rate, above=0.0)
    end_rate = checks.real("end_rate", end_rate, above=start_rate)
    rates = np.geomspace(start_rate, end_rate, checks.integer("steps", steps, at_least=20))
    width = max(1.0, _SMOOTHING * (steps - 1) / math.log10(end_rate / start_rate))
    probe = _fresh_copy(model)
    per_update = keras_internals.unwrap(probe)[0].gradient_accumulation_steps or 1
    data = {"y": y, "sample_weight": sample_weight, "class_weight": class_weight}
    size = None if batch_size is None else checks.integer("batch_size", batch_size)
    losses: list[float] = []
    with keras_internals.own_randomness():
        batches = _endless(x, **data, batch_size=size, shuffle=True)
        first = next(batches)
        if not model.built and keras_internals.has_call(model):
            model.predict_on_batch(keras.utils.unpack_x_y_sample_weight(first)[0])
        length = 2 * steps // 3
        size = sum(
            math.prod(n or 1 for n in getattr(x, "shape", ())) for x in keras.tree.flatten(first)
        )
        more = min(length * per_update - 1, _MOST_KEPT // max(size, 1))
        kept = [first, *itertools.islice(batches, more)]
        batches = itertools.chain(kept, batches)
        with _borrowed(model, probe) as restart:
            for rate in rates:
                probe.learning_rate = rate
                logs = [_train(model, next(batches)) for _ in range(per_update)]
                losses.append(float(np.mean(logs)))
                if _has_blown_up(losses, width):
                    break
            finite = np.array([loss for loss in losses if math.isfinite(loss)])
            smoothed = _checked(rates[: len(finite)], finite, width, len(losses) < steps)

            def trial(rate: float) -> float:
                restart()
                probe.learning_rate = rate
                same = itertools.islice(itertools.cycle(kept), length * per_update)
                logs = [_train(model, batch) for batch in same]
                return (
                    mean
                    if math.isfinite(mean := float(np.mean(logs[-len(logs) // 4 :])))
                    else math.inf
                )

            best = _climb(trial, rates[smoothed.argmin()] / _MARGIN)
    return RateSweep(
        rates[: len(finite)], finite, smoothed, float(f"{best * _FOR_A_WHOLE_RUN:.2g}")
    )


def _climb(trial: Callable[[float], float], start: float) -> float:
    """Halve the rate, or else double it, for as long as the trial's loss falls."""
    loss, power = functools.cache(lambda power: trial(start * 2.0**power)), 0
    for step in (-1, 1):
        while abs(power) < _MOST_DOUBLINGS and (
            loss(power + step) < loss(power) or (step < 0 and math.isinf(loss(power)))
        ):
            power += step
    return start * 2.0**power


def _train(model: keras.Model, batch: Any) -> float:
    model.reset_metrics()
    logs = model.train_on_batch(*keras.utils.unpack_x_y_sample_weight(batch), return_dict=True)
    if "loss" not in logs:
        raise ValueError(f"The logs of `train_step` must hold 'loss', but hold {list(logs)}.")
    return float(logs["loss"])


def _fresh_copy(model: keras.Model) -> keras.Optimizer:
    optimizer = getattr(model, "optimizer", None)
    inner = keras_internals.optimizers_of(model)
    if len(inner) != 1 or optimizer is None or keras_internals.is_multi(optimizer):
        raise ValueError("`model` must be compiled, with one optimizer that has one learning rate.")
    config = {**inner[0].get_config(), "learning_rate": 0.0}
    config.pop("learning_rate_scale", None)
    probe = type(inner[0]).from_config(config)
    patterns, keys = keras_internals.exclusions(inner[0])
    if patterns or keys:
        excluded = [w for w in model.trainable_weights if not keras_internals.decays(inner[0], w)]
        probe.exclude_from_weight_decay(excluded, patterns)
    if optimizer is inner[0]:
        return probe
    return keras.optimizers.LossScaleOptimizer(probe, optimizer.initial_scale)


def _endless(x: Any, **arguments: Any) -> Iterator[Any]:
    while True:
        is_empty = True
        for batch in keras_internals.batches_of(x, **arguments):
            is_empty = False
            yield batch
        if is_empty or isinstance(x, Iterator):
            raise ValueError(
                "`x` ran out before the sweep ended. Give more data, or fewer `steps`."
            )


@contextlib.contextmanager
def _borrowed(model: keras.Model, optimizer: keras.Optimizer) -> Iterator[Callable[[], None]]:
    """Give the model another optimizer for a while. Yields a function that undoes all training."""
    values = [(v, np.array(v.numpy())) for v in (*model.variables, *model.metrics_variables)]
    known = {id(variable) for variable, _ in values}
    attributes = {"optimizer": optimizer, "train_function": None, "steps_per_execution": 1}
    originals = {name: getattr(model, name) for name in attributes}
    [inner] = keras_internals.unwrap(optimizer)

    def restart() -> None:
        for variable, value in values:
            variable.assign(value)
        fresh = type(optimizer).from_config(optimizer.get_config())
        fresh.build(keras_internals.weights(inner))
        for variable, start in zip(optimizer.variables, fresh.variables, strict=True):
            variable.assign(start)

    try:
        for name, value in attributes.items():
            setattr(model, name, value)
        yield restart
    finally:
        for name, value in originals.items():
            setattr(model, name, value)
        for variable in model.metrics_variables:
            if id(variable) not in known:  # The first step built it.
                variable.assign(np.zeros(variable.shape, variable.dtype))
        for variable, value in values:
            variable.assign(value)


def _smoothed(losses: np.ndarray, width: float) -> np.ndarray:
    places = np.arange(len(losses))
    shares = np.exp(-0.5 * ((places[:, None] - places) / width) ** 2)
    # A blow-up must not drag up the steps before it.
    capped = np.minimum(losses, losses[0] + _BLOW_UP * np.ptp(losses[: losses.argmin() + 1]))
    return shares @ capped / shares.sum(axis=1)


def _has_blown_up(losses: list[float], width: float) -> bool:
    if not math.isfinite(losses[-1]):
        return True
    recent = math.ceil(width)
    if len(losses) < 4 * recent:
        return False
    earlier = np.array(losses[:-recent])
    start = np.median(earlier[: 3 * recent])
    spread = max(
        np.ptp(earlier[: earlier.argmin() + 1]), np.ptp(earlier[: 3 * recent]), abs(start) / 10
    )
    return bool(min(losses[-recent:]) > start + _BLOW_UP * spread)


def _checked(rates: np.ndarray, losses: np.ndarray, width: float, has_blown_up: bool) -> np.ndarray:
    """The smoothed losses. Raises a `ValueError` if the loss never fell."""
    if len(losses) < 3:
        raise ValueError(
            "The loss is not finite from the start. Check the data, or lower `start_rate`."
        )
    smoothed = _smoothed(losses, width)
    gain = smoothed[0] - smoothed.min()
    if not gain > 1e-4 * abs(smoothed[0]) or smoothed.argmin() <= width:
        advice = "Lower `start_rate`" if has_blown_up else "Raise `end_rate`, or `batch_size`"
        raise ValueError(f"The loss did not fall at any rate up to {rates[-1]:.2g}. {advice}.")
    return smoothed
