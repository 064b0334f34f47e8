from typing import Any

import numpy as np

from keras_optim.backends.base import Kernel, Tensor
from keras_optim.core import ops, options
from keras_optim.core.families import AdamFamily
from keras_optim.core.rule import Slots, Step


class Adam(AdamFamily):
    """Averages the gradient and its square, and corrects both for starting at zero.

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

    bias_correction = options.correction()
    amsgrad = options.flag()
    lazy = options.flag()

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        bias_correction: bool | str = True,
        *,
        amsgrad: bool = False,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)
        self.bias_correction = bias_correction
        self.amsgrad = amsgrad
        self.lazy = lazy

    def initial_slots(self) -> dict[str, float]:
        return super().initial_slots() | ({"max_second_moment": 0.0} if self.amsgrad else {})

    def moments(self, gradient: Tensor, slots: Slots, step: Step) -> Slots:
        moments = super().moments(gradient, slots, step)
        if self.amsgrad:
            largest = ops.maximum(slots["max_second_moment"], moments["second_moment"])
            moments["max_second_moment"] = largest
        return moments

    def change(self, moments: Slots, step: Step) -> Tensor:
        squares = moments["max_second_moment" if self.amsgrad else "second_moment"]
        return super().change({**moments, "second_moment": squares}, step)

    def kernel(self, step: Step) -> Kernel | None:
        if self.epsilon_placement == "inside":
            return None
        arguments = {"beta_1": step.beta_1, "beta_2": step.beta_2, "epsilon": step.offset}
        return Kernel("adam", {"step_size": step.step_size, **arguments})

    def suits_float32_kernel(self) -> bool:
        # Every β up to 0.999 passes. A small β₂ would let `v + (g² − v)` cancel to zero.
        return self.beta_2 >= 0.5 and all(
            abs(float(np.float32(beta)) - beta) <= 3e-5 * (1 - beta)
            for beta in (self.beta_1, self.beta_2)
        )
