import math
from typing import Any

from keras_optim.backends.base import Scalars, Tensor
from keras_optim.core import ops, options
from keras_optim.core.families import AdamFamily
from keras_optim.core.rule import Slots, Step, Update


class Nadam(AdamFamily):
    """Adam with Nesterov's look-ahead (Dozat, 2016). `m` and `v` are Adam's.

        μₜ = β₁·(1 − 0.5·0.96^(t·ψ))             ψ = `momentum_decay`, Πₜ = μ₁·…·μₜ
        m̂ = μₜ₊₁·m / (1 − Πₜ₊₁) + (1 − μₜ)·g / (1 − Πₜ)
        w ← w − η·m̂ / (√(v/c₂) + ε)

    Without the first correction, both `1 − Π` are 1. The default `ψ` is Dozat's and PyTorch's.
    Keras has `momentum_decay=1`; None holds `μ` at `β₁`, as Optax does.
    """

    bias_correction = options.correction()
    momentum_decay = options.constant(optional=True)

    def __init__(
        self,
        learning_rate: Any = 0.002,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        bias_correction: bool | str = True,
        *,
        momentum_decay: float | None = 0.004,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)
        self.bias_correction = bias_correction
        self.momentum_decay = momentum_decay

    def initial_scalars(self) -> dict[str, float]:
        return {"momentum_product": 1.0}

    def _momentum(self, count: Tensor, step: Step) -> Tensor:
        if self.momentum_decay is None:
            return step.beta_1.value
        return step.beta_1.value * (1 - 0.5 * ops.exp(math.log(0.96) * self.momentum_decay * count))

    def corrections(self, step: Step) -> tuple[Tensor, Tensor]:
        product = step.momentum_product * self._momentum(step.count + 1, step)
        return 1 - step.bias_correction[0] * product, super().corrections(step)[1]

    def carry(self, step: Step) -> Scalars:
        return {"momentum_product": step.momentum_product * self._momentum(step.count, step)}

    def prepare(self, step: Step) -> Scalars:
        scalars = super().prepare(step)
        gradient_correction = 1 - step.bias_correction[0] * step.momentum_product
        gradient_share = (1 - self._momentum(step.count, step)) / gradient_correction
        return scalars | {
            "moment_share": self._momentum(step.count + 1, step),
            "gradient_share": gradient_share * scalars["first_correction"],
        }

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        moments = self.moments(gradient, slots, step)
        ahead = step.moment_share * moments["first_moment"] + step.gradient_share * gradient
        return Update(self.change({**moments, "first_moment": ahead}, step), **moments)
