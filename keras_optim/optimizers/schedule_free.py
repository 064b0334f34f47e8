from typing import Any

from keras_optim.core.optimizer import Optimizer
from keras_optim.rules import ops, options
from keras_optim.rules.epsilon import beside_root, nonzero
from keras_optim.rules.rule import Scalars, Slot, Slots, Step, Tensor, Update


class ScheduleFreeAdamW(Optimizer):
    """AdamW with weight averaging instead of a decaying learning rate (Defazio et al., 2024).

        v ← β₂·v + (1−β₂)·g²                     slot `second_moment`
        z ← z − ηₜ·[g / (√(v/c₂) + ε) + λ·y]     slot `fast_weight`
        x ← (1−c)·x + c·z                        c = aₜ / Σa, aₜ = (the largest ηₜ so far)²
        y = β₁·x + (1−β₁)·z

    `ηₜ` rises to `η` over `warmup_steps` updates. Gradients are taken at `y`, which is what the
    model holds while it trains. The result is `x`: see `averaged_weights`. After `fit` the model
    holds `x`, and the next `fit` goes on from `y`.
    """

    default_learning_rate = 0.0025
    decays_itself = True
    positional = ("beta_1", "beta_2", "epsilon", "warmup_steps")

    beta_1 = options.decay_rate(default=0.9, above=0.0)
    beta_2 = options.decay_rate(default=0.999)
    epsilon = options.number(default=1e-8)
    warmup_steps = options.count(at_least=0, default=0)
    bias_correction = options.correction("second", "none")

    def initial_slots(self) -> dict[str, Slot]:
        return {"fast_weight": Slot(lambda weight: weight), "second_moment": Slot()}

    def initial_scalars(self) -> dict[str, float]:
        return {"largest_rate": 0.0, "total_share": 0.0}

    def rate_in_effect(self, step: Step) -> Any:
        return step.learning_rate * ops.minimum(step.count / max(self.warmup_steps, 1), 1.0)

    def carry(self, step: Step) -> Scalars:
        rate = self.rate_in_effect(step)
        largest = ops.maximum(step.largest_rate, rate)
        return {"rate": rate, "largest_rate": largest, "total_share": step.total_share + largest**2}

    def prepare(self, step: Step) -> Scalars:
        corrects = step.bias_correction[1]
        return {"second_correction": corrects * step.beta_2.bias(step.count) + (1 - corrects)}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        y, z, root = step.weight, slots["fast_weight"], ops.sqrt(step.second_correction)
        v = ops.average(slots["second_moment"], gradient * gradient, step.beta_2)
        direction = root * gradient / (ops.sqrt(v) + beside_root(step.epsilon * root))
        move = -step.rate * (direction + step.weight_decay * y)
        c = step.largest_rate**2 / nonzero(step.total_share)
        # The change of y, once x is written in terms of y and z.
        change = c * (z - y) + (step.beta_1.complement + step.beta_1.value * c) * move
        return Update(change, fast_weight=z + move, second_moment=v)

    def averaged_weight(self, slots: Slots, step: Step) -> Tensor:
        y, z = step.weight, slots["fast_weight"]
        return y + step.beta_1.complement / step.beta_1.value * (y - z)
