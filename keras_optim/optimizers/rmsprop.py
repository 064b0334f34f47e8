from typing import Any

from keras_optim.backends.base import Tensor
from keras_optim.core import ops, options
from keras_optim.core.families import Adaptive, momentum_update
from keras_optim.core.rule import Slots, Step, Update


class RMSprop(Adaptive):
    """Divides each step by the root of an average of squared gradients (Tieleman and Hinton, 2012).

        s ← γ·s + (1−γ)·g²        slot `second_moment`, γ = `rho`
        w ← w − η·g / (√s + ε)

    `centered` replaces `s` by the variance `max(s − m², 0)`, with `m` in the slot `first_moment`.
    `momentum` sends the rescaled gradient through `SGD`'s rule, with the slot `velocity`.
    `lazy` updates only the rows that a sparse gradient touches.
    Keras and Optax use `epsilon_placement="inside"`; PyTorch uses
    `learning_rate_placement="outside"`.
    """

    rho = options.decay_rate()
    momentum = options.number(below=1.0)
    centered = options.flag()
    learning_rate_placement = options.choice("inside", "outside")
    lazy = options.flag()

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        centered: bool = False,
        epsilon: float = 1e-7,
        *,
        epsilon_placement: str = "outside",
        learning_rate_placement: str = "inside",
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.rho = rho
        self.momentum = momentum
        self.centered = centered
        self.epsilon = epsilon
        self.epsilon_placement = epsilon_placement
        self.learning_rate_placement = learning_rate_placement
        self.lazy = lazy

    def initial_slots(self) -> dict[str, float]:
        wanted = {"second_moment": True, "first_moment": self.centered, "velocity": self.momentum}
        return {name: 0.0 for name in wanted if wanted[name]}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        spread = ops.average(slots["second_moment"], gradient * gradient, step.rho)
        moments = {"second_moment": spread}
        if self.centered:
            mean = moments["first_moment"] = ops.average(slots["first_moment"], gradient, step.rho)
            spread = ops.maximum(spread - mean * mean, 0.0)
        direction = gradient / self.denominator(spread, step)
        update = momentum_update(direction, slots, step, self.learning_rate_placement)
        return Update(update.change, **moments, **update.slots)
