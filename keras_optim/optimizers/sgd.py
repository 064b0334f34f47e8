from typing import Any

from keras_optim.backends.base import Kernel, Tensor
from keras_optim.core import options
from keras_optim.core.families import momentum_update
from keras_optim.core.optimizer import Optimizer
from keras_optim.core.rule import Slots, Step, Update


class SGD(Optimizer):
    """Gradient descent, `w ← w − η·g`, with optional momentum `ρ` in the slot `velocity`.

    `learning_rate_placement="inside"`, as in Keras and Sutskever et al. (2013):

        v ← ρ·v − η·g
        w ← w + v                 with `nesterov`: w ← w + ρ·v − η·g

    `"outside"`, as in PyTorch and Optax. The two agree while `η` is constant:

        v ← ρ·v + g
        w ← w − η·v               with `nesterov`: w ← w − η·(g + ρ·v)

    With `nesterov`, `w` is the look-ahead point, so no second gradient is needed.
    """

    momentum = options.number(below=1.0)
    nesterov = options.flag()
    learning_rate_placement = options.choice("inside", "outside")

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        *,
        learning_rate_placement: str = "inside",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.momentum = momentum
        self.nesterov = nesterov
        self.learning_rate_placement = learning_rate_placement

    def initial_slots(self) -> dict[str, float]:
        return {"velocity": 0.0} if self.momentum else {}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        return momentum_update(gradient, slots, step, self.learning_rate_placement, self.nesterov)

    def ignores_zeros(self) -> bool:
        return not self.slot_names

    def kernel(self, step: Step) -> Kernel:
        arguments = {
            "learning_rate": step.learning_rate,
            "momentum": step.momentum,
            "nesterov": self.nesterov,
            "inside": self.learning_rate_placement == "inside",
        }
        return Kernel("momentum" if self.slot_names else "descent", arguments)


class Momentum(SGD):
    """`SGD` with a momentum of 0.9."""

    def __init__(self, learning_rate: Any = 0.01, momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(learning_rate, momentum, **kwargs)


class Nesterov(SGD):
    """`SGD` with Nesterov's momentum of 0.9."""

    nesterov = options.choice(True)

    def __init__(self, learning_rate: Any = 0.01, momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(learning_rate, momentum, **{"nesterov": True, **kwargs})
