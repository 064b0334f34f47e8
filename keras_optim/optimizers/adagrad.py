from typing import Any

from keras_optim.backends.base import Kernel, Tensor
from keras_optim.core import options
from keras_optim.core.families import Adaptive
from keras_optim.core.rule import Slots, Step, Update


class Adagrad(Adaptive):
    """Divides each step by the root of the weight's summed squared gradients (Duchi et al., 2011).

        s ← s + g²                slot `accumulator`
        w ← w − η·g / (√s + ε)

    Keras and Optax use `epsilon_placement="inside"`, `√(s + ε)`, and start `s` at 0.1.
    """

    initial_accumulator_value = options.constant()

    def __init__(
        self,
        learning_rate: Any = 0.01,
        initial_accumulator_value: float = 0.0,
        epsilon: float = 1e-7,
        *,
        epsilon_placement: str = "outside",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.initial_accumulator_value = initial_accumulator_value
        self.epsilon = epsilon
        self.epsilon_placement = epsilon_placement

    def initial_slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        accumulator = slots["accumulator"] + gradient * gradient
        change = -step.learning_rate * gradient / self.denominator(accumulator, step)
        return Update(change, accumulator=accumulator)

    def ignores_zeros(self) -> bool:
        return True

    def kernel(self, step: Step) -> Kernel | None:
        if self.epsilon_placement == "inside":
            return None
        return Kernel("adagrad", {"learning_rate": step.learning_rate, "epsilon": step.offset})
