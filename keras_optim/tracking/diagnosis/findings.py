"""The faults that a diagnosis looks for. `experiments/diagnosis.py` measures how well."""

import dataclasses
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_optim.tracking.diagnosis.curves import Curve, Curves

#: Fewer steps say nothing about a trend.
_FEWEST_STEPS = 20
_TOO_HIGH = "The rate is too high: try a tenth of it, a warm-up, or `global_clipnorm=1`."


@dataclasses.dataclass(frozen=True)
class Finding:
    #: "non-finite", "spike", "vanishing", "diverging" or "stalled".
    kind: str
    step: int
    #: As in the run's metrics, or None if no one layer stands out.
    layer: str | None
    #: The evidence, and what to try.
    text: str


def find(curves: Curves) -> list[Finding]:
    """The findings for one fit, in the order of their steps."""
    diverging = _diverging(curves)
    # The later spikes and the dead layers of a run that has diverged are only its symptoms.
    spikes = _spikes(curves.between(-math.inf, diverging.step) if diverging else curves)
    if diverging and any(each.step >= diverging.step - 1 for each in spikes):
        text = diverging.text.replace(_TOO_HIGH, "That spike threw the weights off for good.")
        diverging = dataclasses.replace(diverging, text=text)
    found = [*spikes, diverging, _non_finite(curves, has_diverged=diverging is not None)]
    if not diverging:
        found.append(_vanishing(curves) or _stalled(curves))
    return sorted(filter(None, found), key=lambda each: each.step)


def _non_finite(curves: Curves, has_diverged: bool) -> Finding | None:
    watched = {f"`{name}`" if name != "loss" else "loss": x for name, x in curves.losses.items()}
    watched |= {"gradient": curves.gradient_norm, "update": curves.update_norm}
    bad = {name: x.steps[~np.isfinite(x.values)] for name, x in watched.items()}
    if not (firsts := {name: int(steps[0]) for name, steps in bad.items() if len(steps)}):
        return None
    what = min(firsts, key=firsts.__getitem__)
    step, layer = firsts[what], None
    text = f"The {what} became NaN or infinite at step {step:,}"
    if has_diverged:
        text += ", after the loss had risen. That rise is the cause."
    elif what == "gradient":
        # Gradients flow backwards, so the cause lies in or after the last layer that they spoil.
        spoiled = [k for k, x in curves.gradients.items() if not math.isfinite(x.at(step) or 0)]
        layer = spoiled[-1] if spoiled else None
        text += (
            f", while the loss was finite. Look {f'in or after `{layer}` ' if layer else ''}for a "
            "root, a logarithm, a norm or a division that met 0."
        )
    elif step == watched[what].steps[0]:
        text += ", the first. Look for a NaN in the data, and at the loss and the starting weights."
    else:
        text += (
            ", with no rise before it. That points to the batch, not the rate. Look for a NaN or "
            "an extreme value in the data."
        )
    if (
        np.isfinite(watched[what].values[-1])
        and not np.isfinite(curves.validation.values[-1:]).all()
    ):
        text += (
            " Training went on, but the validation loss is NaN. Batch normalisation's statistics "
            "keep a NaN even if the update is skipped, so such a model needs `Recover()`."
        )
    elif np.isfinite(watched[what].values[-1]):
        text += f" It happened {_times(len(bad[what]))}, and training went on."
    elif not (has_diverged or curves.skipped_updates):
        text += (
            " `Recover()` trains past such a step. So does `skip_nonfinite=True`, unless the model "
            "has batch normalisation."
        )
    return Finding("non-finite", step, layer, text)


def _spikes(curves: Curves) -> list[Finding]:
    """The three largest spikes in the gradient norm, or in the loss if no norm was logged.

    Late in training most values are tiny, so a spike must also be far above the early values.
    """
    what, curve = (
        ("gradient", curves.gradient_norm) if curves.gradient_norm else ("loss", curves.loss)
    )
    steps, values = curve.finite()
    if len(values) < 10:
        return []
    usual = max(np.quantile(abs(values), 0.9), np.quantile(abs(values[:50]), 0.9, method="lower"))
    found: list[tuple[float, int]] = []
    for index in np.flatnonzero(values > 10 * usual)[:1000]:
        earlier = abs(values[max(index - 50, 0) : index])
        updates = curves.update_norm.between(steps[index] - 50, steps[index] - 1).values
        if len(updates) > 4 and updates[-1] > 10 * np.median(updates):
            continue  # A large update came first, so the rate is the cause, not the batch.
        if len(earlier) >= 5 and values[index] > max(
            20 * np.median(earlier), 4 * earlier[-5:].max()
        ):
            found.append((values[index] / (np.median(earlier) or usual or 1), int(steps[index])))
    findings = []
    for rank, (factor, step) in enumerate(sorted(found, reverse=True)[:3]):
        squares = {name: (x.at(step) or 0) ** 2 for name, x in curves.gradients.items()}
        layer = max(squares, key=squares.__getitem__) if any(squares.values()) else None
        share = "mostly" if layer and squares[layer] > sum(squares.values()) / 2 else "largest"
        where = f", {share} in `{layer}`" if layer else ""
        text = f"At step {step:,} the {what} was {_round(factor)} times its recent level{where}."
        if curves.update_norm.at(step) == 0 and curves.skipped_updates:
            text += " The update was skipped. Look at that batch."
        elif not rank:
            text += " Look at that batch. `global_clipnorm` or `skip_spikes=10` limits the harm."
        if not rank and len(found) > 3:
            text += f" It is the largest of {len(found):,} spikes."
        findings.append(Finding("spike", step, layer, text))
    return findings


def _starting_loss(values: np.ndarray) -> float:
    """The first batch's loss, raised towards the next few if noise explains their being higher."""
    late = values[len(values) // 2 :]
    if len(late) < 5 or not (values > 0).all():
        return float(values[0])
    noise = np.exp(np.quantile(abs(np.diff(np.log(late))), 0.95))
    return float(np.clip(np.quantile(values[:9], 0.75), values[0], values[0] * noise**2))


def _has_diverged(values: np.ndarray, has_overflowed: bool) -> bool:
    """Whether the loss has diverged. It compares windows of steps, since batches are noisy."""
    start, width = _starting_loss(values), min(max(len(values) // 20, 8), 50, len(values) // 2)
    windows = sliding_window_view(values, width)[:: max(len(values) // 2000, 1)]
    best, tail = windows[np.median(windows, 1).argmin()], values[-width:]
    scale = max(abs(start), start - np.median(best))
    if has_overflowed:
        earlier = values[: len(values) // 2].max()
        is_gradual = len(values) < 6 or values[-2] > start + 2 * scale
        return bool(is_gradual and values[-1] > earlier + 10 * max(abs(earlier), scale))
    if len(values) < _FEWEST_STEPS:
        return bool(tail.min() > start + 100 * scale)
    if not scale or np.median(tail) < start - 0.25 * scale:
        return False
    is_above_start = tail.min() > start + 0.5 * scale and np.median(tail) > start + scale
    has_lost_its_gain = tail.min() > best.max() and np.median(best) < start - 0.5 * scale
    has_blown_up = sliding_window_view(values, 3).min(1).max() > max(start, tail.max()) + 2 * scale
    return bool(is_above_start or has_lost_its_gain or has_blown_up)


def _diverging(curves: Curves) -> Finding | None:
    loss = curves.loss.finite()
    if len(loss.values) < 2:
        return None
    has_overflowed = not np.isfinite(curves.loss.values[-1])
    # Weights that have hardly moved can't be the cause of a rise.
    ratios = [each.finite().values.max(initial=0) for each in curves.ratios.values()]
    has_moved = max(ratios, default=1) * (loss.steps[-1] - loss.steps[0] + 1) > 0.1
    is_sampled = not curves.gradient_norm
    if not ((has_moved or is_sampled) and _has_diverged(loss.values, has_overflowed)):
        return None
    start, end = loss.values[0], np.median(loss.values[-8:])
    peak = int(loss.values.argmax())
    usual = np.quantile(loss.values[: peak + 1], 0.1, method="lower")
    calm = np.flatnonzero(loss.values[: peak + 1] <= usual + 0.5 * abs(start))
    step = int(loss.steps[min(calm[-1] + 1, peak)])
    ending = "" if has_overflowed else f", and ended at {end:.3g}"
    text = (
        f"From step {step:,} the loss rose from {loss.values[calm[-1]]:.3g} to "
        f"{loss.values[peak]:.3g}{ending}. {_TOO_HIGH}"
    )
    return Finding("diverging", step, None, text)


def _typical(curve: Curve) -> float:
    """The curve's median over the last two thirds of its steps."""
    steps, values = curve.finite()
    return (
        float(np.median(values[steps >= steps[-1] - (steps[-1] - steps[0]) * 2 / 3]))
        if len(steps)
        else math.nan
    )


def _vanishing(curves: Curves) -> Finding | None:
    if len(curves.gradients) < 2 or len(curves.gradient_norm.steps) < _FEWEST_STEPS:
        return None
    sizes = {name: _typical(curve) for name, curve in curves.gradients.items()}
    largest = max(sizes, key=lambda name: np.nan_to_num(sizes[name]))
    moves = {name: _typical(curves.ratios.get(name, Curve())) for name in sizes}
    starved = [
        name
        for name, size in sizes.items()
        if size < sizes[largest] * (1e-6 if moves[name] > 1e-5 else 1e-4)
    ]
    if not starved or _loss_reduction(curves.loss) > 0.9:
        return None
    layer = starved[0]
    if sizes[layer]:
        text = f"`{layer}` gets {sizes[layer] / sizes[largest]:.0e} of the gradient of `{largest}`"
        advice = "Try residual connections, normalisation, or ReLU in place of a sigmoid."
    else:
        text = f"`{layer}` gets no gradient at all"
        advice = "Look for dead ReLUs, which a lower rate avoids, or for a cut in the graph."
    text += "." if moves[layer] > 1e-5 else ", and its weights have hardly moved."
    if len(starved) > 1:
        text += f" So it is for {len(starved) - 1} more of the {len(sizes)} layers."
    return Finding("vanishing", int(curves.gradients[layer].steps[0]), layer, f"{text} {advice}")


def _loss_reduction(loss: Curve) -> float:
    """The fraction by which the loss has fallen, minus what noise could explain."""
    values = loss.finite().values
    if len(values) < _FEWEST_STEPS:
        return 0.0
    early, late = values[: max(len(values) // 20, 5)], values[len(values) // 2 :]
    noise = 3 * late.std() / math.sqrt(len(early))
    return float((early.mean() - late.mean() - noise) / (abs(early.mean()) or 1))


def _stalled(curves: Curves) -> Finding | None:
    loss = curves.loss.finite()
    if len(loss.values) < max(_FEWEST_STEPS, len(curves.loss.values) / 2) or not curves.ratios:
        return None
    moves = [each for each in map(_typical, curves.ratios.values()) if not math.isnan(each)]
    # How far the weights could have come if all updates had gone one way.
    reach = max(moves, default=math.inf) * (loss.steps[-1] - loss.steps[0])
    if not (max(moves, default=1) < 1e-5 and reach < 3e-3) or _loss_reduction(loss) > 0.02:
        return None
    text = (
        f"Nothing moves: the loss stays near {np.median(loss.values):.3g}, and no layer changes by "
        f"more than {max(moves):.0e} of its size in an update. "
    )
    is_flat = curves.gradient_norm and _typical(curves.gradient_norm) == 0
    text += (
        "The gradient is 0, so look at the loss."
        if is_flat
        else "Raise the rate. If it has a schedule, check that the schedule has not ended."
    )
    return Finding("stalled", int(loss.steps[0]), None, text)


def _round(factor: float) -> str:
    return f"{float(f'{factor:.2g}'):,.0f}" if factor < 1e7 else f"{factor:.0e}"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")
