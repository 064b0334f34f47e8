from typing import Any

from keras_optim.core.optimizer import Optimizer
from keras_optim.rules import ops, options
from keras_optim.rules.epsilon import denominator
from keras_optim.rules.rule import Scalars, Slots, Step, Tensor, Update


def corrections(step: Step, beta_1: ops.Decay, beta_2: ops.Decay, count: Any) -> Scalars:
    """The bias corrections: `c = 1 − βᵗ` for a moment that is corrected, and else 1."""
    first, second = step.bias_correction  # Each is 0 or 1, so one graph serves every mode.
    return {
        "first_correction": first * beta_1.bias(count) + (1 - first),
        "second_correction": second * beta_2.bias(count) + (1 - second),
    }


def adam_change(rate: Any, m: Tensor, v: Tensor, step: Step, placement: str) -> Tensor:
    """Adam's step `−η·(m/c₁) / (√(v/c₂) + ε)`. The corrections are folded into η and ε."""
    root = ops.sqrt(step.second_correction)
    scale = {"outside": root, "inside": step.second_correction, "uncorrected": 1.0}[placement]
    size = rate * root / step.first_correction
    return -size * m / denominator(v, step.epsilon * scale, placement)


class AdamFamily(Optimizer):
    """The options and slots that Adam's relatives share."""

    positional: tuple[str, ...] = ("beta_1", "beta_2", "epsilon", "bias_correction")

    beta_1 = options.decay_rate(default=0.9)
    beta_2 = options.decay_rate(default=0.999)
    epsilon = options.number(default=1e-8)
    epsilon_placement = options.choice("outside", "inside", "uncorrected")

    def initial_slots(self) -> dict[str, Any]:
        return {"first_moment": 0.0, "second_moment": 0.0}

    def prepare(self, step: Step) -> Scalars:
        return corrections(step, step.beta_1, step.beta_2, step.count)

    def moments(self, gradient: Tensor, slots: Slots, step: Step) -> tuple[Tensor, Tensor]:
        m = ops.average(slots["first_moment"], gradient, step.beta_1)
        return m, ops.average(slots["second_moment"], gradient * gradient, step.beta_2)

    def change(self, m: Tensor, v: Tensor, step: Step) -> Tensor:
        return adam_change(step.learning_rate, m, v, step, self.epsilon_placement)

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        m, v = self.moments(gradient, slots, step)
        return Update(self.change(m, v, step), first_moment=m, second_moment=v)


class Adam(AdamFamily):
    """Keeps moving averages of the gradient and its square, with bias correction.

        m ← β₁·m + (1−β₁)·g       slot `first_moment`
        v ← β₂·v + (1−β₂)·g²      slot `second_moment`
        w ← w − η·(m/c₁) / (√(v/c₂) + ε)

    From Kingma and Ba (2015). `bias_correction` says which of `c₁` and `c₂` are `1 − βᵗ` instead
    of 1: `"both"` or True, `"first"`, `"second"`, and `"none"` or False.

    `epsilon_placement="uncorrected"` gives Keras' `(√v + ε) / √c₂`; `"inside"`, `√(v/c₂ + ε)`.
    `amsgrad` divides by the largest `v` so far, in the slot `max_second_moment`. As in Reddi et
    al. (2018), Keras and PyTorch, that is the maximum of the raw `v`; Optax corrects first.
    `lazy` updates only the rows that a sparse gradient touches.
    """

    positional: tuple[str, ...] = ("beta_1", "beta_2", "epsilon", "amsgrad")

    bias_correction = options.correction()
    amsgrad = options.flag()
    lazy = options.flag()

    def initial_slots(self) -> dict[str, Any]:
        return super().initial_slots() | ({"max_second_moment": 0.0} if self.amsgrad else {})

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        if not self.amsgrad:
            return super().rule(gradient, slots, step)
        m, v = self.moments(gradient, slots, step)
        peak = ops.maximum(slots["max_second_moment"], v)
        return Update(
            self.change(m, peak, step), first_moment=m, second_moment=v, max_second_moment=peak
        )
