from keras_optim.core.optimizer import Optimizer
from keras_optim.rules import options
from keras_optim.rules.rule import Slots, Step, Tensor, Update


def momentum_update(
    direction: Tensor, slots: Slots, step: Step, placement: str, nesterov: bool = False
) -> Update:
    """An SGD step along `direction`, with momentum if there is a `velocity` slot."""
    rate = step.learning_rate
    if "velocity" not in slots:
        return Update(-rate * direction)
    push = -rate * direction if placement == "inside" else direction
    velocity = step.momentum * slots["velocity"] + push
    change = step.momentum * velocity + push if nesterov else velocity
    return Update(change if placement == "inside" else -rate * change, velocity=velocity)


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

    default_learning_rate = 0.01
    positional = ("momentum", "nesterov")

    momentum = options.number(default=0.0, below=1.0)
    nesterov = options.flag()
    learning_rate_placement = options.choice("inside", "outside")

    def initial_slots(self) -> dict[str, float]:
        return {"velocity": 0.0} if self.momentum else {}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        return momentum_update(gradient, slots, step, self.learning_rate_placement, self.nesterov)

    def ignores_zeros(self) -> bool:
        return not self.initial_slots()


class Momentum(SGD):
    """`SGD` with a momentum of 0.9."""

    momentum = options.number(default=0.9, below=1.0)


class Nesterov(SGD):
    """`SGD` with Nesterov's momentum of 0.9."""

    momentum = options.number(default=0.9, below=1.0)
    nesterov = options.choice(True)
