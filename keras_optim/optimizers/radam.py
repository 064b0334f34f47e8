from typing import Any

from keras_optim.backends.base import Scalars, Tensor
from keras_optim.core import ops, options
from keras_optim.core.families import AdamFamily
from keras_optim.core.rule import Slots, Step


class RAdam(AdamFamily):
    """Adam, rectified for the variance of its early steps (Liu et al., 2020).

        ρ∞ = 2/(1−β₂) − 1         ρₜ = ρ∞ − 2t·β₂ᵗ/(1−β₂ᵗ)
        r = √((ρₜ−4)(ρₜ−2)ρ∞ / ((ρ∞−4)(ρ∞−2)ρₜ))
        w ← w − η·r·(m/c₁) / (√(v/c₂) + ε)       if ρₜ > `threshold`
        w ← w − η·m/c₁                           otherwise

    The derivation assumes corrected moments, so there is no `bias_correction`. The paper's
    threshold is 4; PyTorch and Optax use 5, and PyTorch `epsilon_placement="uncorrected"`.
    """

    threshold = options.number(at_least=4.0)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        threshold: float = 4.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)
        self.threshold = threshold

    def corrections(self, step: Step) -> tuple[Tensor, Tensor]:
        return step.beta_1.bias(step.count), step.beta_2.bias(step.count)

    def prepare(self, step: Step) -> Scalars:
        scalars = super().prepare(step)
        limit = 2 / step.beta_2.complement - 1
        # ρₜ as written is a difference of two numbers near ρ∞, which float32 can't resolve.
        rate = ops.minimum(-step.beta_2.log(), 100.0)
        length = step.count + 2 * (_excess(rate) - step.count * _excess(step.count * rate))
        above = ops.maximum((length - 4) * (length - 2) * limit, 0.0)
        below = ops.maximum((limit - 4) * (limit - 2) * length, 1e-30)
        return scalars | {
            "margin": length - step.threshold,
            "step_size": scalars["step_size"] * ops.sqrt(above / below),
            "plain_size": step.learning_rate / scalars["first_correction"],
        }

    def change(self, moments: Slots, step: Step) -> Tensor:
        plain = -step.plain_size * moments["first_moment"]
        return ops.where(step.margin > 0, super().change(moments, step), plain)


def _excess(x: Tensor) -> Tensor:
    """`1/(eˣ − 1) − 1/x + 1/2`, by its series where the terms would cancel."""
    square = x * x
    series = (
        x / 12 * (1 - square / 60 * (1 - square / 42 * (1 - square / 40 * (1 - square / 39.6))))
    )
    return ops.where(x < 0.25, series, 1 / ops.expm1(x) - 1 / x + 0.5)
