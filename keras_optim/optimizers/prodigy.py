from typing import Any

from keras_optim.core.optimizer import Optimizer
from keras_optim.optimizers.adam import corrections
from keras_optim.rules import ops, options
from keras_optim.rules.epsilon import beside_root
from keras_optim.rules.rule import Scalars, Slot, Slots, Step, Tensor, Update


class Prodigy(Optimizer):
    """AdamW that estimates its own rate, from the distance `d` to a solution (Mishchenko and
    Defazio, 2024). Its authors leave `η` at 1. In short runs a lower one can do much better.

        γ = d·η·√c₂/c₁                           with `d` as it was before this update
        m ← β₁·m + (1−β₁)·d·g                    slot `first_moment`
        v ← β₂·v + (1−β₂)·d²·g²                  slot `second_moment`
        s ← β₃·s + (d/d₀)·γ·g                    slot `gradient_trace`
        N ← β₃·N + (d/d₀)·γ·Σ g·(w₀ − w)         slot `initial_weight`; sums run over all weights
        d ← max(d, N / Σ|s|)                     from d₀ = `initial_distance`
        w ← (1 − γ·λ)·w − γ·m / (√v + d·ε)

    `beta_3=None` is `√β₂`. As in the authors' code, correction is off by default. Under a warm-up,
    set `safeguard_warmup`: it puts `d` in place of `γ` in `s`, so that small early rates do not
    inflate `d`.
    """

    default_learning_rate = 1.0
    decays_itself = True
    positional = ("beta_1", "beta_2", "epsilon")

    beta_1 = options.decay_rate(default=0.9)
    beta_2 = options.decay_rate(default=0.999)
    beta_3 = options.number(default=None, above=0.0, below=1.0)
    epsilon = options.number(default=1e-8)
    initial_distance = options.constant(default=1e-6, above=0.0)
    bias_correction = options.correction(default=False)
    safeguard_warmup = options.flag()

    def initial_slots(self) -> dict[str, Slot]:
        return {
            **dict.fromkeys(("first_moment", "second_moment", "gradient_trace"), Slot()),
            "initial_weight": Slot(lambda weight: weight),
        }

    def initial_scalars(self) -> dict[str, float]:
        return {"distance": self.initial_distance, "progress": 0.0}

    def _gamma(self, distance: Any, step: Step) -> Any:
        first, second = corrections(step, step.beta_1, step.beta_2, step.count).values()
        return distance * (step.learning_rate * ops.sqrt(second) / first)

    def rate_in_effect(self, step: Step) -> Any:
        return self._gamma(step.distance, step)

    def _trace(self, gradient: Tensor, slots: Slots, distance: Any, step: Step) -> Tensor:
        size = distance if self.safeguard_warmup else self._gamma(distance, step)
        weighted = distance / self.initial_distance * size * gradient
        return _beta_3(step) * slots["gradient_trace"] + weighted

    def totals(self, gradient: Tensor, slots: Slots, step: Step) -> dict[str, Tensor]:
        weighted = step.distance / self.initial_distance * self.rate_in_effect(step) * gradient
        return {
            "gain": weighted * (slots["initial_weight"] - step.weight),
            "trace_size": abs(self._trace(gradient, slots, step.distance, step)),
        }

    def carry(self, step: Step) -> Scalars:
        progress = _beta_3(step) * step.progress + step.gain
        estimate = ops.where(step.trace_size > 0, progress / step.trace_size, 0.0)
        distance = ops.maximum(step.distance, estimate)
        return {"old_distance": step.distance, "distance": distance, "progress": progress}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        scaled, rate = step.old_distance * gradient, self._gamma(step.old_distance, step)
        m = ops.average(slots["first_moment"], scaled, step.beta_1)
        v = ops.average(slots["second_moment"], scaled * scaled, step.beta_2)
        s = self._trace(gradient, slots, step.old_distance, step)
        direction = m / (ops.sqrt(v) + beside_root(step.distance * step.epsilon))
        change = -rate * (direction + step.weight_decay * step.weight)
        return Update(change, first_moment=m, second_moment=v, gradient_trace=s)


def _beta_3(step: Step) -> Any:
    return ops.where(step.beta_3 > 0, step.beta_3, ops.sqrt(step.beta_2.value))
