from keras_optim.core.optimizer import Optimizer
from keras_optim.optimizers.sgd import momentum_update
from keras_optim.rules import ops, options
from keras_optim.rules.rule import Slots, Step, Tensor, Update


class LARS(Optimizer):
    """Momentum with each weight's step scaled to that weight's norm (You et al., 2017).

        u = g + λ·w                              λ = `weight_decay`
        r = `trust_coefficient`·‖w‖ / ‖u‖        or 1 if either norm is 0
        v ← ρ·v − η·r·u                          slot `velocity`, ρ = `momentum`
        w ← w + v                                with `nesterov`: w ← w + ρ·v − η·r·u

    `r` is also 1 for weights that are excluded from decay, and in a group whose
    `trust_coefficient` is 0.
    """

    default_learning_rate = 1.0
    positional = ("momentum", "trust_coefficient", "nesterov")

    momentum = options.number(default=0.9, below=1.0)
    trust_coefficient = options.like_decay(default=0.001)
    nesterov = options.flag()
    weight_decay_mode = options.choice("l2", "decoupled")

    def initial_slots(self) -> dict[str, float]:
        return {"velocity": 0.0}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        trusted, size = step.trust_coefficient * ops.norm(step.weight), ops.norm(gradient)
        ratio = ops.where((trusted > 0) & (size > 0), trusted / size, 1.0)
        return momentum_update(ratio * gradient, slots, step, "inside", self.nesterov)
