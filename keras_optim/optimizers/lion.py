from keras_optim.core.optimizer import Optimizer
from keras_optim.rules import ops, options
from keras_optim.rules.rule import Slots, Step, Tensor, Update


class Lion(Optimizer):
    """Steps by the sign of a blend of the gradient and its average (Chen et al., 2023).

        w ← w − η·sign(β₁·m + (1−β₁)·g)
        m ← β₂·m + (1−β₂)·g       slot `first_moment`

    The default rate is the paper's; Keras' is ten times as large.
    """

    default_learning_rate = 1e-4
    positional = ("beta_1", "beta_2")

    beta_1 = options.decay_rate(default=0.9)
    beta_2 = options.decay_rate(default=0.99)

    def initial_slots(self) -> dict[str, float]:
        return {"first_moment": 0.0}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        blend = ops.average(slots["first_moment"], gradient, step.beta_1)
        mean = ops.average(slots["first_moment"], gradient, step.beta_2)
        return Update(-step.learning_rate * ops.sign(blend), first_moment=mean)
