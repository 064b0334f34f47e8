"""Whole `fit` calls on a model that people would train."""

import functools

import keras
import numpy as np
from keras import layers

import keras_optim
from benchmarks.timing import milliseconds, race, ratio, table


def _transformer(vocabulary, length, width=256):
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(vocabulary, width)(tokens)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, width // 4)(x, x))
        hidden = layers.Dense(4 * width, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(width)(hidden))
    return keras.Model(tokens, layers.Dense(2, "softmax")(layers.GlobalAveragePooling1D()(x)))


def whole_fit(_names):
    steps, batch_size, vocabulary, length = 8, 8, 30_000, 32
    random = np.random.default_rng(0)
    x = random.integers(0, vocabulary, (steps * batch_size, length)).astype("int32")
    y = random.integers(0, 2, len(x)).astype("int32")
    fits = {}
    for label, library in (("ours", keras_optim), ("Keras", keras.optimizers)):
        model = _transformer(vocabulary, length)
        model.compile(library.AdamW(1e-4, global_clipnorm=1.0), "sparse_categorical_crossentropy")
        fits[label] = functools.partial(model.fit, x, y, batch_size, verbose=0)
    times = race(fits, rounds=5)
    row = [milliseconds(times["ours"] / steps), ratio(times["ours"], times["Keras"])]
    title = f"`fit` of a transformer with {model.count_params():,} weights, AdamW and clipping"
    table(title, ["a step with ours", "÷ Keras"], [row])
