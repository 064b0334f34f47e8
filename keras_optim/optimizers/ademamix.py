from typing import Any

from keras_optim.backends.base import Scalars, Tensor
from keras_optim.core import ops, options
from keras_optim.core.families import AdamFamily
from keras_optim.core.rule import Slots, Step


class AdEMAMix(AdamFamily):
    """Adam with a second, much slower average of the gradient (Pagliardini et al., 2024).

        s ← β₃·s + (1−β₃)·g                      slot `slow_moment`, never corrected
        w ← w − η·(m/c₁ + α·s) / (√(v/c₂) + ε)

    Over `warmup_steps` updates, `α` rises linearly from 0, and the half-life of `s` from that of
    `β₁` to that of `β₃`, as in the paper.
    """

    bias_correction = options.correction()
    beta_3 = options.decay_rate()
    alpha = options.number()
    warmup_steps = options.count()

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        bias_correction: bool | str = True,
        *,
        beta_3: float = 0.9999,
        alpha: float = 5.0,
        warmup_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)
        self.bias_correction = bias_correction
        self.beta_3 = beta_3
        self.alpha = alpha
        self.warmup_steps = warmup_steps

    def initial_slots(self) -> dict[str, float]:
        return super().initial_slots() | {"slow_moment": 0.0}

    def prepare(self, step: Step) -> Scalars:
        scalars = super().prepare(step)
        alpha, slow_decay = step.alpha, step.beta_3
        if self.warmup_steps:
            progress = ops.minimum(step.count / self.warmup_steps, 1.0)
            lifetime = -(1 - progress) / step.beta_1.log() - progress / step.beta_3.log()
            log_rate = -1 / ops.maximum(lifetime, 1e-30)
            alpha = alpha * progress
            slow_decay = ops.Decay.of(ops.exp(log_rate), -ops.expm1(log_rate))
        return scalars | {
            "slow_share": alpha * scalars["first_correction"],
            "slow_decay": slow_decay,
        }

    def moments(self, gradient: Tensor, slots: Slots, step: Step) -> Slots:
        slow = ops.average(slots["slow_moment"], gradient, step.slow_decay)
        return super().moments(gradient, slots, step) | {"slow_moment": slow}

    def change(self, moments: Slots, step: Step) -> Tensor:
        mixed = moments["first_moment"] + step.slow_share * moments["slow_moment"]
        return super().change({**moments, "first_moment": mixed}, step)
