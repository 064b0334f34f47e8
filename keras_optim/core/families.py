"""What several algorithms have in common: momentum, the place of ε and bias correction."""

from typing import Any

from keras_optim.backends.base import Scalars, Tensor
from keras_optim.core import ops, options
from keras_optim.core.optimizer import Optimizer
from keras_optim.core.rule import Slots, Step, Update

#: Stands in for an ε of 0, so that a weight whose gradients were all zero gets 0 and not 0/0.
_SMALLEST_EPSILON = 1e-36


def momentum_update(
    direction: Tensor, slots: Slots, step: Step, placement: str, nesterov: bool = False
) -> Update:
    """Descend along `direction`, through the velocity if there is one."""
    rate = step.learning_rate
    if "velocity" not in slots:
        return Update(-rate * direction)
    push = -rate * direction if placement == "inside" else direction
    velocity = step.momentum * slots["velocity"] + push
    change = step.momentum * velocity + push if nesterov else velocity
    return Update(change if placement == "inside" else -rate * change, velocity=velocity)


class Adaptive(Optimizer):
    """Divides by `D(s)`: `√s + ε` with ε `"outside"`, `√(s + ε)` with ε `"inside"`."""

    epsilon = options.number()
    epsilon_placement = options.choice("outside", "inside")

    def prepare(self, step: Step) -> Scalars:
        return {"offset": ops.maximum(step.epsilon, _SMALLEST_EPSILON)}

    def denominator(self, squares: Tensor, step: Step) -> Tensor:
        if self.epsilon_placement == "inside":
            return ops.sqrt(squares + step.offset)
        return ops.sqrt(squares) + step.offset


class AdamFamily(Adaptive):
    """Steps by `η·(m/c₁) / D(v/c₂)`, where `c = 1 − βᵗ` for a corrected moment and 1 otherwise.

    Both corrections are folded into `step.step_size` and into the ε of `denominator`, so a rule
    works on the raw moments, and one compiled step serves every mode.
    """

    beta_1 = options.decay_rate()
    beta_2 = options.decay_rate()
    epsilon_placement = options.choice("outside", "inside", "uncorrected")

    def __init__(
        self,
        learning_rate: Any,
        beta_1: float,
        beta_2: float,
        epsilon: float,
        *,
        epsilon_placement: str = "outside",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.epsilon_placement = epsilon_placement

    def initial_slots(self) -> dict[str, float]:
        return {"first_moment": 0.0, "second_moment": 0.0}

    def corrections(self, step: Step) -> tuple[Tensor, Tensor]:
        """`c₁` and `c₂`."""
        first, second = step.bias_correction
        return (
            first * step.beta_1.bias(step.count) + (1 - first),
            second * step.beta_2.bias(step.count) + (1 - second),
        )

    def prepare(self, step: Step) -> Scalars:
        first, second = self.corrections(step)
        root = ops.sqrt(second)
        scale = {"outside": root, "inside": second, "uncorrected": 1.0}[self.epsilon_placement]
        return {
            "first_correction": first,
            "second_correction": second,
            "step_size": step.learning_rate * root / first,
            "offset": ops.maximum(step.epsilon * scale, _SMALLEST_EPSILON),
        }

    def moments(self, gradient: Tensor, slots: Slots, step: Step) -> Slots:
        """The slots' next values."""
        return {
            "first_moment": ops.average(slots["first_moment"], gradient, step.beta_1),
            "second_moment": ops.average(slots["second_moment"], gradient * gradient, step.beta_2),
        }

    def change(self, moments: Slots, step: Step) -> Tensor:
        """The step that follows from the new moments. The logger replays it for `update_norm`."""
        denominator = self.denominator(moments["second_moment"], step)
        return -step.step_size * moments["first_moment"] / denominator

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        moments = self.moments(gradient, slots, step)
        return Update(self.change(moments, step), **moments)
