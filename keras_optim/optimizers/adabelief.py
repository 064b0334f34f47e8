from typing import Any

from keras_optim.backends.base import Tensor
from keras_optim.core import ops, options
from keras_optim.core.families import AdamFamily
from keras_optim.core.rule import Slots, Step


class AdaBelief(AdamFamily):
    """Adam scaled by how far gradients stray from their average (Zhuang et al., 2020).

        m ← β₁·m + (1−β₁)·g                      slot `first_moment`
        s ← β₂·s + (1−β₂)·(g − m)² + ε           slot `second_moment`
        w ← w − η·(m/c₁) / (√(s/c₂) + ε)

    The paper's one ε appears twice. Optax has `eps` and `eps_root` for them, both 1e-16.
    """

    bias_correction = options.correction()

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        bias_correction: bool | str = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)
        self.bias_correction = bias_correction

    def moments(self, gradient: Tensor, slots: Slots, step: Step) -> Slots:
        mean = ops.average(slots["first_moment"], gradient, step.beta_1)
        surprise = gradient - mean
        spread = ops.average(slots["second_moment"], surprise * surprise, step.beta_2)
        return {"first_moment": mean, "second_moment": spread + step.epsilon}
