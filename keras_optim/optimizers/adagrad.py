from keras_optim.core.optimizer import Optimizer
from keras_optim.rules import options
from keras_optim.rules.epsilon import denominator
from keras_optim.rules.rule import Slots, Step, Tensor, Update


class Adagrad(Optimizer):
    """Divides each step by the root of the weight's summed squared gradients (Duchi et al., 2011).

        s ← s + g²                slot `accumulator`
        w ← w − η·g / (√s + ε)

    Keras and Optax use `epsilon_placement="inside"`, `√(s + ε)`, and start `s` at 0.1.
    """

    default_learning_rate = 0.01
    positional = ("initial_accumulator_value", "epsilon")

    initial_accumulator_value = options.constant(default=0.0)
    epsilon = options.number(default=1e-7)
    epsilon_placement = options.choice("outside", "inside")

    def initial_slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        accumulator = slots["accumulator"] + gradient * gradient
        divisor = denominator(accumulator, step.epsilon, self.epsilon_placement)
        return Update(-step.learning_rate * gradient / divisor, accumulator=accumulator)

    def ignores_zeros(self) -> bool:
        return True
