from typing import Any

from keras_optim.backends.base import Tensor
from keras_optim.core import ops, options
from keras_optim.core.families import AdamFamily
from keras_optim.core.rule import Step


class Lamb(AdamFamily):
    """Adam with each weight's step scaled to that weight's norm (You et al., 2020).

        u = (m/c₁) / (√(v/c₂) + ε) + λ·w         λ = `weight_decay`
        w ← w − η·(‖w‖ / ‖u‖)·u                  with a ratio of 1 if either norm is 0

    The paper and Optax put the decay inside `u`, which is `weight_decay_mode="update"`. Keras
    shrinks the weight beforehand, which is `"decoupled"`.
    """

    bias_correction = options.correction()
    weight_decay_mode = options.choice("update", "decoupled", "l2")
    elementwise = False

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        bias_correction: bool | str = True,
        *,
        weight_decay_mode: str = "update",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)
        self.bias_correction = bias_correction
        self.weight_decay_mode = weight_decay_mode

    def rescale(self, change: Tensor, weight: Tensor, step: Step) -> Tensor:
        weight_norm, change_norm = ops.norm(weight), ops.norm(change)
        ratio = step.learning_rate * weight_norm / change_norm
        return change * ops.where((weight_norm > 0) & (change_norm > 0), ratio, 1.0)
