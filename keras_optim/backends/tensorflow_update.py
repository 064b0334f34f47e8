"""TensorFlow updates: a fused kernel where one fits, else the rule in few ops."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.ops.cond_v2 import indexed_case

from keras_optim.backends.base import Job, Kernel, Recipe, Scalars, Tensor, Variable

#: Above this many elements, one compiled pass repays the time that XLA takes to compile it.
SMALL = 65_536


def raw(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def branch(condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`tf.cond` as a single op. Inlined, the branch not taken would cost time for each weight."""
    if tf.executing_eagerly():
        return if_true() if condition else if_false()
    index = tf.cast(condition, tf.int32)
    return indexed_case(index, [if_false, if_true], lower_using_switch_merge=False)


def run_in_xla(job: Job) -> None:
    """XLA fuses the rule anyway. A function for each shape saves tracing it for every weight."""
    update = _for_one_weight(job.recipe, jit_compile=False)
    for each, gradient in zip(job.variables, job.gradients, strict=True):
        update({name: raw(variable) for name, variable in each.items()}, gradient, job.scalars)


def run(job: Job) -> None:
    recipe = job.recipe
    apply_kernel = _choose_kernel(job.kernel(), recipe.dtype)
    # A kernel would need further passes for these; XLA folds them into the rule.
    has_extra_passes = recipe.alters_gradient or recipe.expects_decay()
    for_kernel, by_shape = [], defaultdict(list)
    for each, gradient in zip(job.variables, job.gradients, strict=True):
        variables = {name: raw(variable) for name, variable in each.items()}
        shape = variables["weight"].shape
        is_large = shape.num_elements() > SMALL
        if apply_kernel and not (is_large and has_extra_passes):
            for_kernel.append((variables, gradient))
        elif recipe.elementwise and not is_large:
            by_shape[tuple(shape), gradient.dtype].append((variables, gradient))
        elif tf.distribute.has_strategy():
            _run_stacked(recipe, [(variables, gradient)], job.scalars)
        else:
            _for_one_weight(recipe, jit_compile=True)(variables, gradient, job.scalars)

    for members in by_shape.values():
        _run_stacked(recipe, members, job.scalars)
    if apply_kernel and for_kernel:
        if recipe.shrinks:
            _shrink([variables["weight"] for variables, _ in for_kernel], job.scalars["shrinkage"])
        for variables, gradient in for_kernel:
            handles = {name: variable.handle for name, variable in variables.items()}
            apply_kernel(handles, recipe.gradient(gradient, variables["weight"], job.scalars))


def _run_stacked(
    recipe: Recipe, members: list[tuple[dict[str, tf.Variable], Tensor]], scalars: Scalars
) -> None:
    """Run the rule once for weights of one shape."""
    owners, gradients = zip(*members, strict=True)
    several = len(members) > 1

    def join(tensors: Any) -> Tensor:
        return tf.stack(tensors) if several else tf.convert_to_tensor(tensors[0])

    values = {name: join([variables[name] for variables in owners]) for name in owners[0]}
    for name, value in recipe.advance(values, join(gradients), scalars).items():
        for variables, part in zip(owners, tf.unstack(value) if several else [value], strict=True):
            variables[name].assign(part, read_value=False)


def _for_one_weight(recipe: Recipe, jit_compile: bool) -> Callable[..., None]:
    """The rule as a function that is traced, and perhaps compiled, once for each shape."""

    def update(variables: dict[str, tf.Variable], gradient: Tensor, scalars: Scalars) -> None:
        _run_stacked(recipe, [(variables, gradient)], scalars)

    key = "compiled" if jit_compile else "traced"
    if key not in recipe.cache:
        recipe.cache[key] = tf.function(update, jit_compile=jit_compile or None, autograph=False)
    return recipe.cache[key]


def _shrink(weights: list[tf.Variable], shrinkage: Tensor) -> None:
    def shrink_all() -> None:
        for weight in weights:
            weight.assign_sub(shrinkage * weight, read_value=False)

    branch(shrinkage > 0, shrink_all, lambda: None)


def _choose_kernel(kernel: Kernel | None, dtype: str) -> Callable[[Any, Tensor], Any] | None:
    if kernel is None:
        return None
    ops, given = tf.raw_ops, kernel.arguments
    if kernel.name == "descent":
        return lambda handles, gradient: ops.ResourceApplyGradientDescent(
            var=handles["weight"], alpha=given["learning_rate"], delta=gradient
        )
    if kernel.name == "momentum":
        momentum = ops.ResourceApplyKerasMomentum if given["inside"] else ops.ResourceApplyMomentum
        return lambda handles, gradient: momentum(
            var=handles["weight"],
            accum=handles["velocity"],
            grad=gradient,
            lr=given["learning_rate"],
            momentum=given["momentum"],
            use_nesterov=given["nesterov"],
        )
    if kernel.name == "adagrad":
        return lambda handles, gradient: ops.ResourceApplyAdagradV2(
            var=handles["weight"],
            accum=handles["accumulator"],
            grad=gradient,
            lr=given["learning_rate"],
            epsilon=given["epsilon"],
        )
    return _adam(given, dtype)


def _adam(given: Scalars, dtype: str) -> Callable[[Any, Tensor], Any]:
    # With powers of zero, the kernel's own bias correction is exactly 1.
    zero = tf.zeros((), dtype)

    def apply(handles: Any, gradient: Tensor) -> Any:
        arguments = {
            "var": handles["weight"],
            "m": handles["first_moment"],
            "v": handles["second_moment"],
            "grad": gradient,
            "lr": given["step_size"],
            "beta1": given["beta_1"].value,
            "beta2": given["beta_2"].value,
            "beta1_power": zero,
            "beta2_power": zero,
            "epsilon": given["epsilon"],
        }
        if "max_second_moment" in handles:
            maximum = handles["max_second_moment"]
            return tf.raw_ops.ResourceApplyAdamWithAmsgrad(vhat=maximum, **arguments)
        return tf.raw_ops.ResourceApplyAdam(**arguments)

    return apply
