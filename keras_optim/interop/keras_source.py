"""Conversion from `keras.optimizers`."""

from typing import Any

import keras
import numpy as np

from keras_optim import optimizers, schedules
from keras_optim.core.optimizer import Optimizer
from keras_optim.interop import adoption, keras_conventions, keras_internals


def from_keras(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return the keras-optim equivalent of a Keras optimizer, with the same options and state.

    The original is left as it is. A `LossScaleOptimizer` or `MultiOptimizer` comes back as the
    same wrapper around ours. What can't be converted exactly raises a `ValueError`.
    """
    if isinstance(optimizer, Optimizer):
        return optimizer
    if wrapper := keras_conventions.rewrapped(optimizer, from_keras):
        return wrapper
    algorithm = _algorithm(optimizer)
    config = {**optimizer.get_config(), **keras_conventions.OPTIONS.get(algorithm, {})}
    patterns, keys = keras_internals.exclusions(optimizer)
    config |= {
        "learning_rate": _learning_rate(optimizer),
        "weight_decay_exclusions": {"patterns": patterns, "keys": keys},
    }
    converted = optimizers.BY_NAME[algorithm.lower()](**config)
    keras_conventions.refuse_differences(algorithm, converted, keras_internals.weights(optimizer))
    if optimizer.built:
        _copy_state(optimizer, converted, algorithm)
    return converted


def _algorithm(optimizer: keras.Optimizer) -> str:
    name = type(optimizer).__name__
    if name == "ScheduleFreeAdamW":
        raise ValueError(
            "Can't convert Keras' ScheduleFreeAdamW, whose result is not the algorithm's: it never "
            "gives the average, and weighs its steps otherwise once the rate changes. Create "
            "`keras_optim.ScheduleFreeAdamW` with the same arguments."
        )
    if keras_internals.algorithm(optimizer) is None:
        raise ValueError(
            f"Can't convert {name}: `from_keras` takes instances of Keras' own "
            f"{', '.join(keras_internals.SLOT_LISTS)}, and no subclasses."
        )
    if not keras_internals.is_current(optimizer):
        raise ValueError(
            f"Can't convert the Muon of Keras {keras.__version__}: it has no `rms_rate`."
        )
    return name


def _learning_rate(optimizer: keras.Optimizer) -> Any:
    source, steps = keras_internals.rate_source(optimizer), optimizer.gradient_accumulation_steps
    if isinstance(source, keras.Variable):
        return float(source.numpy())
    if steps and isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
        # Keras evaluates the schedule at the update's last micro-batch.
        return schedules.Recount(source, times=steps, offset=steps - 1)
    return source


def _copy_state(source: keras.Optimizer, target: Optimizer, algorithm: str) -> None:
    weights, lists = keras_internals.weights(source), keras_internals.state(source)

    def arrays_of(index: int) -> dict[str, np.ndarray]:
        return {
            name: each[index].numpy() * keras_conventions.slot_factor(algorithm, name, source)
            for name, each in lists.items()
            if each[index] is not None
        }

    batches = int(keras_internals.batch_counter(source).numpy())
    scalars = {name: variable.numpy() for name, variable in keras_internals.scalars(source).items()}
    arrays = (arrays_of(index) if batches else {} for index in range(len(weights)))
    adoption.adopt(target, weights, batches, arrays, scalars)
