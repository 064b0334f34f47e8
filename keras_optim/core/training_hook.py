"""Takes an average out of a model before the model trains again.

Keras computes a gradient before it calls its optimizer, which would be too late. So this wraps
`make_train_function`, which `fit` and `train_on_batch` call first. It does nothing for a model
that has no optimizer of ours with an average.
"""

from typing import Any

import keras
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
    """The compiled one and those in other attributes, as a GAN's are, without wrappers."""
    held = (each for _, each in owners.attributes(model, keras.Optimizer))
    return list({id(inner): inner for each in held for inner in unwrap(each)}.values())


def install(ours: Any) -> None:
    @wrapt.patch_function_wrapper(keras.Model, "make_train_function")
    def resume_first(make: Any, model: keras.Model, arguments: Any, keywords: Any) -> Any:
        compiled: Any = getattr(model, "optimizer", None)
        for each in optimizers_of(model):
            if isinstance(each, ours) and each.has_average:
                # Loaded state, and what `tf.train.Checkpoint` restores, waits for the variables.
                if each in unwrap(compiled) and model.built and not compiled.built:
                    with backend.scope_of(model):
                        compiled.build(model.trainable_variables)
                each.resume_training()
        return make(*arguments, **keywords)
