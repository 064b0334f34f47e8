from keras_optim.core.optimizer import Optimizer
from keras_optim.rules import ops, options
from keras_optim.rules.epsilon import denominator
from keras_optim.rules.rule import Slots, Step, Tensor, Update


class Adadelta(Optimizer):
    """Scales the gradient by the RMS of recent updates over that of gradients (Zeiler, 2012).

        s ← ρ·s + (1−ρ)·g²        slot `second_moment`
        Δ = g·√(d + ε) / √(s + ε)
        d ← ρ·d + (1−ρ)·Δ²        slot `update_moment`
        w ← w − η·Δ

    The paper has no learning rate, hence the default of 1. Keras' default is 0.001.
    """

    default_learning_rate = 1.0
    positional = ("rho", "epsilon")

    rho = options.decay_rate(default=0.95)
    epsilon = options.number(default=1e-6)
    epsilon_placement = options.choice("inside")

    def initial_slots(self) -> dict[str, float]:
        return {"second_moment": 0.0, "update_moment": 0.0}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        squares = ops.average(slots["second_moment"], gradient * gradient, step.rho)
        recent = denominator(slots["update_moment"], step.epsilon, "inside")
        delta = gradient * recent / denominator(squares, step.epsilon, "inside")
        updates = ops.average(slots["update_moment"], delta * delta, step.rho)
        return Update(-step.learning_rate * delta, second_moment=squares, update_moment=updates)
