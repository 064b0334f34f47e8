import math

from keras_optim.core.matrix_optimizer import MatrixOptimizer
from keras_optim.rules import ops, options
from keras_optim.rules.epsilon import nonzero
from keras_optim.rules.rule import Slot, Slots, Step, Tensor, Update, Weight


class Adafactor(MatrixOptimizer):
    """Factors a matrix's second moment into a row and a column (Shazeer and Stern, 2018).

        βₜ = 1 − t^`beta_2_decay`                q = g² + ε₁
        R ← βₜ·R + (1−βₜ)·(q's row means)        slot `row_moment`; C likewise, `column_moment`
        V = R⊗C / mean(R)                        a vector averages q itself, in `second_moment`
        U = g / √V                               scaled down to an rms of `clip_threshold`
        w ← w − min(η, 1/√t)·max(ε₂, rms(w))·U

    Without `relative_step`, the rate is `η` alone. `βₜ` starts at 0, so nothing needs correcting.
    The default rate is Keras'; PyTorch's is ten times as large.
    """

    positional = ("beta_2_decay", "epsilon_1", "epsilon_2", "clip_threshold", "relative_step")

    beta_2_decay = options.number(default=-0.8, above=-math.inf, at_most=0.0)
    epsilon_1 = options.number(default=1e-30)
    epsilon_2 = options.number(default=1e-3)
    clip_threshold = options.number(default=1.0, above=0.0)
    relative_step = options.flag(default=True)

    def slots_for(self, weight: Weight) -> dict[str, Slot]:
        if weight.matrix is None:
            return {"second_moment": Slot()}
        *stack, rows, columns = weight.matrix.shape
        return {
            "row_moment": Slot(shape=(*stack, rows, 1)),
            "column_moment": Slot(shape=(*stack, 1, columns)),
        }

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        share, epsilon = step.count**step.beta_2_decay, nonzero(step.epsilon_1)
        beta = ops.Decay(1 - share, share)
        if step.matrix is None:
            v = ops.average(slots["second_moment"], gradient * gradient + epsilon, beta)
            direction, moments = gradient / ops.sqrt(v), {"second_moment": v}
        else:
            g = step.matrix.fold(gradient)
            rows = ops.average(slots["row_moment"], ops.mean(g * g, -1) + epsilon, beta)
            columns = ops.average(slots["column_moment"], ops.mean(g * g, -2) + epsilon, beta)
            # One factor at a time: where a row and a column are both near ε₁, V would underflow.
            g = g * (ops.sqrt(ops.mean(rows, -2)) / ops.sqrt(rows)) * columns**-0.5
            direction, moments = (
                step.matrix.unfold(g),
                {"row_moment": rows, "column_moment": columns},
            )
        rate = step.learning_rate
        rate = ops.minimum(rate, step.count**-0.5) if self.relative_step else rate
        size = rate * ops.maximum(step.epsilon_2, _rms(step.weight))
        excess = ops.maximum(_rms(direction) / step.clip_threshold, 1.0)
        return Update(-size / excess * direction, **moments)


def _rms(x: Tensor) -> Tensor:
    return ops.sqrt(ops.mean(x * x))
