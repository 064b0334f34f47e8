"""One weight's update as a pure function: precision and decay around an algorithm's rule."""

from typing import TYPE_CHECKING, Any

from keras_optim.backends.active import backend
from keras_optim.backends.base import Scalars, Tensor
from keras_optim.core import ops
from keras_optim.core.rule import Step

if TYPE_CHECKING:
    from keras_optim.core.optimizer import Optimizer

LOW_PRECISION = ("float16", "bfloat16")


def working_dtype(dtype: str) -> str:
    return "float32" if dtype in LOW_PRECISION else dtype


def widen(values: dict[str, Tensor]) -> Tensor:
    """A weight in full precision: for 16 bits, with what rounding has dropped so far."""
    if "compensation" not in values:
        return values["weight"]
    return backend.cast(values["weight"], "float32") + values["compensation"]


def narrow(weight: Tensor, dtype: str) -> dict[str, Tensor]:
    """The inverse of `widen`."""
    if dtype not in LOW_PRECISION:
        return {"weight": weight}
    rounded = backend.round_to(weight, dtype)
    return {"weight": rounded, "compensation": weight - backend.cast(rounded, "float32")}


class Recipe:
    """How an optimizer updates weights of one dtype that all decay, or all don't."""

    def __init__(self, optimizer: "Optimizer", weight_dtype: str, decays: bool) -> None:
        self.optimizer = optimizer
        self.weight_dtype = weight_dtype
        self.dtype = working_dtype(weight_dtype)
        self.compensated = weight_dtype in LOW_PRECISION
        self.elementwise = optimizer.elementwise
        self.decay_mode = optimizer.weight_decay_mode if decays else None
        self.shrinks = self.decay_mode == "decoupled"
        self.clips_values = bool(optimizer.clipvalue)
        self.scales = (
            bool(
                optimizer.global_clipnorm
                or optimizer.loss_scale_factor
                or optimizer.gradient_accumulation_steps
            )
            and not optimizer.clipnorm
        )  # Clipping tensor by tensor applies the scale itself.
        self.alters_gradient = self.scales or self.clips_values or self.decay_mode == "l2"
        self.cache: dict[str, Any] = {}

    def expects_decay(self) -> bool:
        """A hint for choosing the fastest way. Every way must honour a later `weight_decay`."""
        return self.shrinks and bool(self.optimizer.weight_decay)

    def gradient(self, gradient: Tensor, weight: Tensor, scalars: Scalars) -> Tensor:
        """The gradient as the rule sees it."""
        gradient = backend.cast(gradient, self.dtype)
        if self.scales:
            gradient = gradient * scalars["gradient_scale"]
            if "clip_divisor" in scalars:
                gradient = backend.divide(gradient, scalars["clip_divisor"])
        if self.clips_values:
            limit = scalars["clipvalue"]
            gradient = ops.minimum(ops.maximum(gradient, -limit), limit)
        if self.decay_mode == "l2":
            gradient = gradient + scalars["weight_decay"] * weight
        return gradient

    def advance(
        self, values: dict[str, Tensor], gradient: Tensor, scalars: Scalars
    ) -> dict[str, Tensor]:
        step = Step(scalars)
        weight = widen(values)
        gradient = self.gradient(gradient, weight, scalars)
        if self.shrinks:
            weight = weight - step.shrinkage * weight
        slots = {name: values[name] for name in values if name not in ("weight", "compensation")}
        update = self.optimizer.rule(gradient, slots, step)
        change = update.change
        if self.decay_mode == "update":
            change = change - step.shrinkage * weight
        weight = weight + self.optimizer.rescale(change, weight, step)
        return {**narrow(weight, self.weight_dtype), **update.slots}
