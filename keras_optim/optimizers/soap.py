import functools
from types import MappingProxyType
from typing import Any

from keras_optim.core.matrix_optimizer import MatrixOptimizer
from keras_optim.optimizers.adam import adam_change, corrections
from keras_optim.rules import ops, options
from keras_optim.rules.rule import Scalars, Slot, Slots, Step, Tensor, Update, Weight


class SOAP(MatrixOptimizer):
    """Adam in the eigenbasis of each matrix's gradients (Vyas et al., 2024).

        h = Pᵀ·g·Q                               slots `left_basis` and `right_basis`
        m ← β₁·m + (1−β₁)·h                      slot `first_moment`
        v ← β₂·v + (1−β₂)·h²                     slot `second_moment`
        w ← (1 − η·λ)·(w + P·[Adam's change from m and v]·Qᵀ)
        L ← β₂·L + (1−β₂)·g·gᵀ, R likewise       slots `left_covariance` and `right_covariance`

    The first gradient moves nothing: it sets `L`, `R` and their eigenvectors `P` and `Q`. Every
    `precondition_frequency` updates after it, a step of power iteration renews `P` and `Q`.
    Vectors, and sides above `max_precondition_dim`, are not rotated. By default, neither is a side
    above 2,048 or above six times the other side, which holds the state within 15 times the weight.
    """

    default_learning_rate = 0.003
    decays_itself = True
    positional = ("beta_1", "beta_2", "epsilon")

    beta_1 = options.decay_rate(default=0.95)
    beta_2 = options.decay_rate(default=0.95)
    epsilon = options.number(default=1e-8)
    epsilon_placement = options.choice("uncorrected", "outside", "inside")
    bias_correction = options.correction()
    precondition_frequency = options.count(default=10)
    max_precondition_dim = options.count()

    former_defaults = MappingProxyType({"max_precondition_dim": 10_000})

    def slots_for(self, weight: Weight) -> dict[str, Slot]:
        shape = weight.matrix.shape if weight.matrix else None
        slots = dict.fromkeys(("first_moment", "second_moment"), Slot(shape=shape))
        for side, size in zip(("left", "right"), shape[-2:], strict=True) if shape else ():
            if shape and size <= (self.max_precondition_dim or min(2_048, 6 * min(shape[-2:]))):
                square = Slot(shape=(*shape[:-2], size, size))
                slots |= {f"{side}_covariance": square, f"{side}_basis": square}
        return slots

    def prepare(self, step: Step) -> Scalars:
        return corrections(step, step.beta_1, step.beta_2, ops.maximum(step.count - 1, 1.0))

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        g = step.matrix.fold(gradient) if step.matrix else gradient
        h = ops.where(step.is_first, 0.0, _rotated(g, slots))
        m = ops.average(slots["first_moment"], h, step.beta_1)
        v = ops.average(slots["second_moment"], h * h, step.beta_2)
        change = adam_change(step.learning_rate, m, v, step, self.epsilon_placement)
        change = _rotated(change, slots, back=True)
        change = step.matrix.unfold(change) if step.matrix else change
        change = change - ops.where(step.is_first, 0.0, step.shrinkage) * (step.weight + change)

        slots |= {"first_moment": m, "second_moment": v}
        if sides := [side for side in ("left", "right") if f"{side}_basis" in slots]:
            for side in sides:
                name, product = f"{side}_covariance", g @ g.T if side == "left" else g.T @ g
                slots[name] = ops.average(slots[name], product, step.beta_2)
            is_due = ~step.is_first & ((step.count - 1) % self.precondition_frequency == 0)
            slots = ops.when(step.is_first, functools.partial(_first_bases, sides), **slots)
            slots = ops.when(is_due, functools.partial(_next_bases, sides), **slots)
        return Update(change, **slots)


def _rotated(x: Tensor, slots: Slots, back: bool = False) -> Tensor:
    if (left := slots.get("left_basis")) is not None:
        x = (left if back else left.T) @ x
    if (right := slots.get("right_basis")) is not None:
        x = x @ (right.T if back else right)
    return x


def _first_bases(sides: list[str], **slots: Any) -> Slots:
    return {f"{side}_basis": ops.eigenvectors(slots[f"{side}_covariance"]) for side in sides}


def _next_bases(sides: list[str], **slots: Any) -> Slots:
    """Update the bases by one power iteration. `v` is reordered and `m` rotated to match."""
    bases, v = {}, slots["second_moment"]
    for side in sides:
        basis = slots[f"{side}_basis"]
        image = slots[f"{side}_covariance"] @ basis
        order = ops.falling_order(ops.sum(basis * image, -2))
        bases[f"{side}_basis"] = ops.orthogonal_factor(ops.columns(image, order))
        v = ops.columns(v.T, order).T if side == "left" else ops.columns(v, order)
    m = _rotated(_rotated(slots["first_moment"], slots, back=True), bases)
    return {**bases, "first_moment": m, "second_moment": v}
