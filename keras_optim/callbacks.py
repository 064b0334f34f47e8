"""Keras callbacks that work with our optimizers."""

import itertools
from typing import Any

import keras

from keras_optim import checks
from keras_optim.core.optimizer import Optimizer
from keras_optim.interop import keras_internals


class AveragedWeights(keras.callbacks.Callback):
    """Validates, predicts and saves with the averaged weights, and trains on exactly as without.

    The average is Schedule-Free's, or the moving one under `use_ema`. It stays in the model from
    the end of one epoch's training to the start of the next. Without validation data, list this
    before the callbacks that should see it. A checkpoint made then holds both sets of weights.

    Args:
        data: Inputs, in any form that `fit` takes as `x`. If given, the statistics of batch
            normalisation are renewed from them for the averaged weights.
        batch_size: For arrays.
        batches: The most batches of `data` to use each time.
    """

    def __init__(self, data: Any = None, batch_size: int = 32, batches: int = 100) -> None:
        super().__init__()
        self._data = data
        self._batch_size = checks.integer("batch_size", batch_size)
        self._batches = checks.integer("batches", batches)
        self._is_fitting = False
        self._swapped: list[Optimizer] = []

    def _optimizers(self) -> list[Optimizer]:
        inner = keras_internals.optimizers_of(self.model)
        return [each for each in inner if isinstance(each, Optimizer) and each.has_average]

    def _swap_in(self) -> None:
        self._swapped = [each for each in self._optimizers() if each.swap_in_average()]
        if self._swapped and self._data is not None:
            self._renew_statistics()

    def _swap_back(self) -> None:
        for optimizer in () if self._is_fitting else self._swapped:
            optimizer.resume_training()

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._optimizers():
            raise ValueError(
                "`AveragedWeights` needs an optimizer of keras-optim that keeps an average: "
                "`ScheduleFreeAdamW`, or any with `use_ema=True`."
            )
        self._is_fitting = True

    def on_train_end(self, logs: Any = None) -> None:
        self._is_fitting = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for optimizer in self._optimizers():
            optimizer.resume_training()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._swap_in()

    def on_test_begin(self, logs: Any = None) -> None:
        self._swap_in()

    def on_test_end(self, logs: Any = None) -> None:
        self._swap_back()

    on_predict_begin, on_predict_end = on_test_begin, on_test_end

    def _renew_statistics(self) -> None:
        """They become means over the batches. Nothing else changes, not even dropout's seed."""
        layers = [
            layer
            for layer in keras_internals.all_layers(self.model)
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        ]
        renewed = {
            id(each) for layer in layers for each in (layer.moving_mean, layer.moving_variance)
        }
        others = [
            (v, v.numpy()) for v in self.model.non_trainable_variables if id(v) not in renewed
        ]
        momenta = [layer.momentum for layer in layers]
        batches = (
            keras_internals.batches_of(self._data, batch_size=self._batch_size) if layers else ()
        )
        seen = None
        try:
            with keras_internals.own_randomness():
                for seen, batch in enumerate(itertools.islice(batches, self._batches)):
                    for layer in layers:
                        layer.momentum = seen / (seen + 1)
                    self.model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=True)
        finally:
            for layer, momentum in zip(layers, momenta, strict=True):
                layer.momentum = momentum
            for variable, value in others:
                variable.assign(value)
        if layers and seen is None:
            raise ValueError("The `data` of `AveragedWeights` has run out. It is read every epoch.")
