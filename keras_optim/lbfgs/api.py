"""`minimize`, which validates the model and data, runs L-BFGS, and calls Keras' callbacks."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_optim import checks
from keras_optim.interop import keras_internals
from keras_optim.lbfgs.gradients import FlatWeights
from keras_optim.lbfgs.objective import DataBatch, Objective, read_batches
from keras_optim.lbfgs.search import Search

#: The largest workspace that SciPy can use, since it indexes the workspace with 32-bit integers.
_MOST_NUMBERS = 2**31 - 2**20
_TRAINING_ONLY = (
    *(keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.GaussianNoise),
    keras.layers.BatchNormalization,
)


def minimize(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    batch_size: int | None = None,
    max_iterations: int = 1000,
    memory: int | None = None,
    validation_data: Any = None,
    validation_freq: int = 1,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    verbose: int | str = "auto",
) -> keras.callbacks.History:
    """Minimise a compiled model's loss over all the data, with L-BFGS.

    The model runs as in `evaluate`, and its optimizer is not used. Frozen weights don't change, and
    a `NonNeg` constraint becomes a bound. However the search ends, the model is left with the best
    weights that were found.

    Args:
        model: Its loss includes regularisers and `add_loss`.
        x: As in `fit`, and so are `y`, `sample_weight`, `validation_data`, `validation_freq`,
            `callbacks` and `verbose`, with an iteration as an epoch.
        batch_size: The most samples to evaluate at once. It does not change the result.
        max_iterations: Each iteration evaluates the loss once, or a few times.
        memory: The number of past steps from which the curvature is estimated. The default is 50
            for up to 20,000 parameters, and falls to 10 for larger models.

    Returns:
        A `History`, whose `stop_reason` says why it stopped and what to try.
    """
    max_iterations = checks.integer("max_iterations", max_iterations)
    validation_freq = checks.integer("validation_freq", validation_freq)
    batch_size = None if batch_size is None else checks.integer("batch_size", batch_size)
    _check_model(model)
    batches, validation = read_batches(x, y, sample_weight, batch_size), []
    if validation_data is not None:
        inputs, targets, weights = keras.utils.unpack_x_y_sample_weight(validation_data)
        validation = read_batches(inputs, targets, weights, batch_size)
    # This builds the model and its loss, and shows any mismatch with the data.
    keras_internals.loss_of(model, *batches[0].map(keras.ops.convert_to_tensor))
    _check_weights(model)
    flat = FlatWeights(model)
    memory = _checked_memory(memory, flat.size)
    search = Search(Objective(model, batches), _lower_bounds(flat), memory)
    listed = keras.callbacks.CallbackList(
        list(callbacks or ()),
        add_history=True,
        add_progbar=verbose != 0,
        model=model,
        verbose=2 if verbose == "auto" else verbose,
        epochs=max_iterations,
        steps=1,
        minimizer={"optimizer": "L-BFGS-B", "memory": str(memory)},
    )
    has_metrics = any(
        keras_internals.compiled_with(model)[k] for k in ("metrics", "weighted_metrics")
    )

    def after_iteration(loss: float) -> bool:
        is_validated = validation and len(search.losses) % validation_freq == 0
        if callbacks or has_metrics or is_validated:
            flat.write(search.best)
        listed.on_epoch_begin(len(search.losses) - 1)
        listed.on_train_batch_begin(0)
        logs = (_evaluate(model, batches) if has_metrics else {}) | {"loss": loss}
        listed.on_train_batch_end(0, logs)
        if is_validated:
            listed.on_test_begin()
            listed.on_test_end(results := _evaluate(model, validation))
            logs |= {f"val_{name}": value for name, value in results.items()}
        listed.on_epoch_end(len(search.losses) - 1, logs)
        return not model.stop_training

    model.stop_training = False
    listed.on_train_begin()
    history = model.history = next(
        x for x in listed.callbacks if isinstance(x, keras.callbacks.History)
    )
    history.stop_reason = "It was interrupted. To go on from the best point, call `minimize` again."
    try:
        history.stop_reason = search.run(max_iterations, after_iteration)
    finally:
        flat.write(search.best)
    listed.on_train_end({name: values[-1] for name, values in history.history.items()})
    if verbose:
        print(history.stop_reason)
    return history


def _evaluate(model: keras.Model, batches: list[DataBatch]) -> dict[str, Any]:
    if len(batches) == 1:  # This spares the setting up that `evaluate` does on each call.
        model.reset_metrics()
        return model.test_on_batch(*batches[0], return_dict=True)
    packed = (keras.utils.pack_x_y_sample_weight(*batch) for batch in batches)
    return model.evaluate(packed, steps=len(batches), verbose=0, return_dict=True)


def _check_model(model: keras.Model) -> None:
    if not getattr(model, "compiled", False):
        raise ValueError('Compile the model first, as in `model.compile(loss="mse")`.')
    is_own = {
        name: not getattr(model, name).__module__.startswith("keras.")
        for name in ("train_step", "compute_loss")
    }
    if is_own["train_step"] and not is_own["compute_loss"]:
        raise ValueError(
            f"{type(model).__name__} has its own `train_step`, whose loss `minimize` can't see. "
            "Compute that loss in `compute_loss`."
        )


def _check_weights(model: keras.Model) -> None:
    if not model.trainable_variables:
        raise ValueError("The model has no trainable weights.")
    for weight in model.trainable_variables:
        if weight.dtype not in ("float32", "float64"):
            raise ValueError(
                f"'{weight.path}' is {weight.dtype}, but L-BFGS needs float32 or float64."
            )
        if (
            weight.constraint is not None
            and type(weight.constraint) is not keras.constraints.NonNeg
        ):
            raise ValueError(
                f"'{weight.path}' has a constraint that L-BFGS can't keep. It takes only `NonNeg`. "
                "Put a penalty into the loss, or build the constraint into the layer's formula."
            )
    layers = keras_internals.all_layers(model)
    if names := [
        x.name for x in layers if isinstance(x, _TRAINING_ONLY) and getattr(x, "rate", 1) > 0
    ]:
        warnings.warn(
            f"`minimize` runs {', '.join(names[:3])}{' and others' * (len(names) > 3)} as "
            "`evaluate` does, so that the loss is fixed: dropout and noise are off, and batch "
            "normalisation uses its moving statistics and does not update them.",
            stacklevel=3,
        )


def _checked_memory(memory: int | None, size: int) -> int:
    memory = (
        min(max(1_000_000 // size, 10), 50) if memory is None else checks.integer("memory", memory)
    )
    if (2 * memory + 5) * size + 11 * memory**2 > _MOST_NUMBERS:
        raise ValueError(
            f"{size:,} weights with `memory={memory}` are more than SciPy's L-BFGS-B can hold. "
            "Lower `memory`, freeze some layers, or use `fit`."
        )
    return memory


def _lower_bounds(flat: FlatWeights) -> np.ndarray | None:
    if all(weight.constraint is None for weight in flat.weights):
        return None
    bounds = np.full(flat.size, -np.inf)
    for weight, part in zip(flat.weights, flat.slices, strict=True):
        if weight.constraint is not None:
            bounds[part] = 0
    return bounds
