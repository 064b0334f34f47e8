"""A transformer that predicts the next token of a text, in two sizes."""

import functools
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from keras import layers

from keras_optim import checks
from keras_optim.backends.active import backend
from keras_optim.problems import corpus
from keras_optim.studies.plan.problem import Problem

_SIZES = {
    "small": {"width": 48, "depth": 2, "context": 32, "batch_size": 32, "steps": 600},
    "large": {"width": 384, "depth": 6, "context": 256, "batch_size": 32, "steps": 600},
}
_HEAD_WIDTHS = {"small": 16, "large": 64}
_STEPS_PER_EPOCH = {"small": 20, "large": 30}
_SUBWORDS = 8192
_VALIDATION_WINDOWS = 256


def _windows(text: np.ndarray, starts: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    places = starts[:, None] + np.arange(context)
    return text[places], text[places + 1]


def _check_width(size: str, width: int) -> None:
    if checks.integer("width", width) % _HEAD_WIDTHS[size]:
        raise ValueError(f"`width` must be a multiple of {_HEAD_WIDTHS[size]}. Received: {width=}")


def _transformer(size: str, context: int, /, width: int, depth: int) -> keras.Model:
    head, vocabulary = _HEAD_WIDTHS[size], _SUBWORDS if size == "large" else corpus.CHARACTERS
    _check_width(size, width)
    dtype = "mixed_bfloat16" if size == "large" and backend.device_name() != "cpu" else None
    tokens = keras.Input((context,), dtype="int32")
    positions = keras.ops.cumsum(keras.ops.ones_like(tokens), axis=1) - 1
    x = layers.Embedding(vocabulary, width, name="tokens", dtype=dtype)(tokens)
    x += layers.Embedding(context, width, name="positions", dtype=dtype)(positions)
    for _ in range(checks.integer("depth", depth)):
        attention = layers.MultiHeadAttention(width // head, head, dtype=dtype)
        normalised = layers.LayerNormalization(dtype=dtype)(x)
        x += attention(normalised, normalised, use_causal_mask=True)
        normalised = layers.LayerNormalization(dtype=dtype)(x)
        hidden = layers.Dense(4 * width, "relu", dtype=dtype)(normalised)
        x += layers.Dense(width, dtype=dtype)(hidden)
    x = layers.LayerNormalization(dtype=dtype)(x)
    return keras.Model(tokens, layers.Dense(vocabulary, name="logits", dtype=dtype)(x))


def text_transformer(
    width: int | None = None,
    depth: int | None = None,
    context: int | None = None,
    batch_size: int | None = None,
    *,
    size: str = "small",
    steps: int | None = None,
    folder: str | Path | None = None,
) -> Problem:
    """A language model. Its text depends on the installed Python, and so do its losses.

    Args:
        width, depth, context, batch_size, steps: In place of the size's own: 48, 2, 32, 32 and
            600 for the small one, and 384, 6, 256, 32 and 600 for the large one.
        size: "small" has 67,000 weights, and predicts the characters of Python's language
            reference. "large" has 17 million, predicts 8,192 subwords, and sees none twice.
        folder: For the large size, a folder of text files to use in place of Python's source.
    """
    given = {
        "width": width,
        "depth": depth,
        "context": context,
        "batch_size": batch_size,
        "steps": steps,
    }
    own = _SIZES[checks.one_of("size", size, tuple(_SIZES))]
    width, depth, context, batch_size, steps = (
        checks.integer(name, own[name] if value is None else value) for name, value in given.items()
    )
    _check_width(size, width)
    if size == "large":
        held_out_count = (_VALIDATION_WINDOWS + 1) * context
        count = held_out_count + steps * batch_size * context + 1
        held_out, train = np.split(corpus.subwords(folder, count, _SUBWORDS), [held_out_count])
    elif folder is not None:
        raise ValueError('`folder` needs `size="large"`.')
    else:
        train, held_out = corpus.characters()
    if context >= len(held_out):
        raise ValueError(f"`context` must be below {len(held_out)}. Received: context={context}")

    def batches(seed: int, batch_size: int = batch_size) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        random = np.random.default_rng(seed)
        while size == "small":
            yield _windows(train, random.integers(len(train) - context, size=batch_size), context)
        starts = context * random.permutation((len(train) - 1) // context)
        for first in range(0, len(starts) - batch_size + 1, batch_size):
            yield _windows(train, starts[first : first + batch_size], context)

    starts = np.linspace(0, len(held_out) - context - 1, _VALIDATION_WINDOWS, dtype=int)
    per_epoch = min(steps, _STEPS_PER_EPOCH[size])
    return Problem(
        name="text-transformer" + "-large" * (size == "large"),
        build_model=functools.partial(_transformer, size, context, width=width, depth=depth),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        train=batches,
        validation=_windows(held_out, starts, context),
        steps_per_epoch=per_epoch,
        epochs=steps // per_epoch,
    )


large_text_transformer = functools.partial(text_transformer, size="large")
