from typing import Any

from keras_optim.core.optimizer import Optimizer
from keras_optim.optimizers.sgd import momentum_update
from keras_optim.rules import ops, options
from keras_optim.rules.epsilon import denominator
from keras_optim.rules.rule import Slots, Step, Tensor, Update


class RMSprop(Optimizer):
    """Divides each step by the root of an average of squared gradients (Tieleman and Hinton, 2012).

        s ← γ·s + (1−γ)·g²        slot `second_moment`, γ = `rho`
        w ← w − η·g / (√s + ε)

    `centered` replaces `s` by the variance `max(s − m², 0)`, with `m` in the slot `first_moment`.
    `momentum` sends the rescaled gradient through `SGD`'s rule, with the slot `velocity`.
    `lazy` updates only the rows that a sparse gradient touches.
    Keras and Optax use `epsilon_placement="inside"`; PyTorch uses
    `learning_rate_placement="outside"`.
    """

    positional = ("rho", "momentum", "centered", "epsilon")

    rho = options.decay_rate(default=0.9)
    momentum = options.number(default=0.0, below=1.0)
    centered = options.flag()
    epsilon = options.number(default=1e-7)
    epsilon_placement = options.choice("outside", "inside")
    learning_rate_placement = options.choice("inside", "outside")
    lazy = options.flag()

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        if len(positional) > 3 and isinstance(positional[3], float):  # Keras has ε first.
            keywords["epsilon"], positional = positional[3], positional[:3] + positional[4:]
        super().__init__(*positional, **keywords)

    def initial_slots(self) -> dict[str, float]:
        wanted = {"second_moment": True, "first_moment": self.centered, "velocity": self.momentum}
        return {name: 0.0 for name in wanted if wanted[name]}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        spread = ops.average(slots["second_moment"], gradient * gradient, step.rho)
        moments = {"second_moment": spread}
        if self.centered:
            mean = moments["first_moment"] = ops.average(slots["first_moment"], gradient, step.rho)
            spread = ops.maximum(spread - mean * mean, 0.0)
        direction = gradient / denominator(spread, step.epsilon, self.epsilon_placement)
        update = momentum_update(direction, slots, step, self.learning_rate_placement)
        return Update(update.change, **moments, **update.slots)
