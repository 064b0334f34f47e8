"""Each interface that users call, beside Keras' optimizer, on models that people would train."""

import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_optim
from benchmarks.steps import ON
from benchmarks.timing import race, ratio, table


def _transformer(vocabulary, length, width=256):
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(vocabulary, width)(tokens)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, width // 4)(x, x))
        hidden = layers.Dense(4 * width, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(width)(hidden))
    return keras.Model(tokens, layers.Dense(2, "softmax")(layers.GlobalAveragePooling1D()(x)))


def _embedding(vocabulary, length):
    model = [
        layers.Embedding(vocabulary, 96),
        layers.GlobalAveragePooling1D(),
        layers.Dense(2, "softmax"),
    ]
    return keras.Sequential([keras.Input((length,), dtype="int32"), *model])


def _narrow(vocabulary, length):
    hidden = [layers.Dense(45, "relu") for _ in range(30)]
    return keras.Sequential(
        [
            keras.Input((length,)),
            layers.Rescaling(1 / vocabulary),
            *hidden,
            layers.Dense(2, "softmax"),
        ]
    )


def _wide_in_bfloat16(vocabulary, length):
    hidden = [layers.Dense(1_100, "relu", dtype="bfloat16") for _ in range(5)]
    return keras.Sequential(
        [
            keras.Input((length,)),
            layers.Rescaling(1 / vocabulary),
            *hidden,
            # On TensorFlow, Keras' clipping fails on a mix of dtypes.
            layers.Dense(2, "softmax", dtype="bfloat16"),
        ]
    )


MODELS = {
    "transformer": (_transformer, 30_000),
    "embedding": (_embedding, 250_000),
    "30 narrow layers": (_narrow, 100),
    "bfloat16 layers": (_wide_in_bfloat16, 100),
}
STEPS, BATCH_SIZE, LENGTH = 8, 8, 32


def _calls(library, build, vocabulary, folder):
    random = np.random.default_rng(0)
    x = random.integers(0, vocabulary, (STEPS * BATCH_SIZE, LENGTH)).astype("int32")
    y = random.integers(0, 2, len(x)).astype("int32")

    def compiled(**arguments):
        model = build(vocabulary, LENGTH)
        optimizer = library.AdamW(1e-4, global_clipnorm=1.0)
        model.compile(optimizer, "sparse_categorical_crossentropy", **arguments)
        return model

    model, path = compiled(), Path(folder, f"{library.__name__}.weights.h5")
    gradients = [keras.ops.ones(each.shape, each.dtype) for each in model.trainable_weights]
    loader = compiled()
    loader.optimizer.build(loader.trainable_weights)

    def eager_apply():
        loader.optimizer.apply(gradients, loader.trainable_weights)
        keras.ops.convert_to_numpy(loader.trainable_weights[-1])

    calls = {
        "fit": functools.partial(model.fit, x, y, BATCH_SIZE, verbose=0),
        "train_on_batch": functools.partial(model.train_on_batch, x[:BATCH_SIZE], y[:BATCH_SIZE]),
        "save_weights": functools.partial(model.save_weights, path),
        "load_weights": functools.partial(loader.load_weights, path),
        "eager apply": eager_apply,
    }
    if keras.config.backend() == "tensorflow":  # JAX always compiles, and Inductor takes minutes.
        calls["jit_compile"] = functools.partial(
            compiled(jit_compile=True).fit, x, y, BATCH_SIZE, verbose=0
        )
    return calls, model.count_params()


def interfaces(_names):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (build, vocabulary) in MODELS.items():
            (ours, count), (theirs, _) = (
                _calls(library, build, vocabulary, folder)
                for library in (keras_optim, keras.optimizers)
            )
            times = [race({"ours": ours[call], "Keras": theirs[call]}, rounds=3) for call in ours]
            rows.append(
                [
                    f"{name}, {count:,} weights",
                    *(ratio(each["ours"], each["Keras"]) for each in times),
                ]
            )
    table(f"{ON}: AdamW with clipping, our time ÷ Keras'", ["model", *ours], rows)
