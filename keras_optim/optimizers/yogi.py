from typing import Any

from keras_optim.backends.base import Tensor
from keras_optim.core import ops, options
from keras_optim.core.families import AdamFamily
from keras_optim.core.rule import Slots, Step


class Yogi(AdamFamily):
    """Adam whose second moment moves by `g²` alone, so it forgets slowly (Zaheer et al., 2018).

        m ← β₁·m + (1−β₁)·g                      slot `first_moment`
        v ← v − (1−β₂)·sign(v − g²)·g²           slot `second_moment`
        w ← w − η·(m/c₁) / (√(v/c₂) + ε)

    `initial_accumulator_value` starts `v`. Optax starts both moments at 1e-6.
    """

    bias_correction = options.correction()
    initial_accumulator_value = options.constant()

    def __init__(
        self,
        learning_rate: Any = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-3,
        bias_correction: bool | str = True,
        *,
        initial_accumulator_value: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)
        self.bias_correction = bias_correction
        self.initial_accumulator_value = initial_accumulator_value

    def initial_slots(self) -> dict[str, float]:
        return {"first_moment": 0.0, "second_moment": self.initial_accumulator_value}

    def moments(self, gradient: Tensor, slots: Slots, step: Step) -> Slots:
        square, old = gradient * gradient, slots["second_moment"]
        return {
            "first_moment": ops.average(slots["first_moment"], gradient, step.beta_1),
            "second_moment": old - step.beta_2.complement * (ops.sign(old - square) * square),
        }
