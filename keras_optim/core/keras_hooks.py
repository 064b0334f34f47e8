"""Patches two methods of Keras for our optimizers. Keras' own optimizers are not affected."""

from typing import Any

import keras
import numpy as np
import wrapt

from keras_optim.backends.active import backend
from keras_optim.state import owners


def unwrap(optimizer: keras.Optimizer | None) -> list[keras.Optimizer]:
    """The optimizers that do the updating, inside any of Keras' wrappers."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return unwrap(optimizer.inner_optimizer)
    if optimizer is not None and is_multi(optimizer):
        return list(optimizer.optimizers)
    return [] if optimizer is None else [optimizer]


def is_multi(optimizer: keras.Optimizer | None) -> bool:
    """Keras has had `MultiOptimizer` since 3.15."""
    return isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """All of a model's optimizers, unwrapped: the compiled one, and any in other attributes."""
    held = (each for _, each in owners.attributes(model, keras.Optimizer))
    return list({id(inner): inner for each in held for inner in unwrap(each)}.values())


def install(ours: Any) -> None:
    @wrapt.patch_function_wrapper(keras.Optimizer, "load_own_variables")
    def load_wrapper_alone(load: Any, optimizer: Any, arguments: Any, keywords: Any) -> Any:
        """Load only a wrapper's own variables. Keras would also load ours, by position."""
        if not (optimizer.built and any(isinstance(each, ours) for each in unwrap(optimizer))):
            return load(*arguments, **keywords)
        [store], own = arguments, vars(optimizer)["_variables"]
        saved = [np.asarray(store[str(i)]) for i in range(len(own)) if str(i) in store.keys()]  # noqa: SIM118
        if [(x.shape, x.dtype) for x in saved] == [(tuple(x.shape), x.dtype) for x in own]:
            for variable, value in zip(own, saved, strict=True):
                variable.assign(value)
        return None

    @wrapt.patch_function_wrapper(keras.Model, "make_train_function")
    def resume_first(make: Any, model: keras.Model, arguments: Any, keywords: Any) -> Any:
        """Swap the training weights back in, before Keras computes a gradient at the average."""
        compiled: Any = getattr(model, "optimizer", None)
        for each in optimizers_of(model):
            if isinstance(each, ours) and each.has_average:
                # State from a file or a `tf.train.Checkpoint` is applied only on `build`.
                if each in unwrap(compiled) and model.built and not compiled.built:
                    with backend.scope_of(model):
                        compiled.build(model.trainable_variables)
                each.resume_training()
        return make(*arguments, **keywords)
