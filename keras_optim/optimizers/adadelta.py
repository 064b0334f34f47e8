from typing import Any

from keras_optim.backends.base import Tensor
from keras_optim.core import ops, options
from keras_optim.core.families import Adaptive
from keras_optim.core.rule import Slots, Step, Update


class Adadelta(Adaptive):
    """Gives each step the size of the recent ones (Zeiler, 2012).

        s ← ρ·s + (1−ρ)·g²        slot `second_moment`
        Δ = g·√(d + ε) / √(s + ε)
        d ← ρ·d + (1−ρ)·Δ²        slot `update_moment`
        w ← w − η·Δ

    The paper has no learning rate, hence the default of 1. Keras' default is 0.001.
    """

    rho = options.decay_rate()
    epsilon_placement = options.choice("inside")

    def __init__(
        self,
        learning_rate: Any = 1.0,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        *,
        epsilon_placement: str = "inside",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.rho = rho
        self.epsilon = epsilon
        self.epsilon_placement = epsilon_placement

    def initial_slots(self) -> dict[str, float]:
        return {"second_moment": 0.0, "update_moment": 0.0}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        squares = ops.average(slots["second_moment"], gradient * gradient, step.rho)
        recent = self.denominator(slots["update_moment"], step)
        delta = gradient * recent / self.denominator(squares, step)
        updates = ops.average(slots["update_moment"], delta * delta, step.rho)
        return Update(-step.learning_rate * delta, second_moment=squares, update_moment=updates)
