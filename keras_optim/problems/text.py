"""Predicting the next character of Python's language reference, which ships with Python."""

import functools
from collections.abc import Iterator
from pydoc_data import topics

import keras
import numpy as np
from keras import layers

from keras_optim import checks
from keras_optim.studies.plan.problem import Problem

#: A line break, and the printable characters of ASCII.
_ALPHABET = 96
_HEAD_WIDTH = 16
_VALIDATION_WINDOWS = 256


@functools.cache
def _corpus() -> tuple[np.ndarray, np.ndarray]:
    """Characters for training, and every tenth paragraph's for validation."""
    # Topics quote each other, and a paragraph that was trained on must not be validated on.
    paragraphs = dict.fromkeys(
        " ".join(paragraph.split())
        for _, text in sorted(topics.topics.items())
        for paragraph in text.split("\n\n")
    )

    def encoded(is_held_out: bool) -> np.ndarray:
        chosen = (each for i, each in enumerate(paragraphs) if (i % 10 == 0) == is_held_out)
        codes = np.frombuffer("\n".join(chosen).encode("ascii", "replace"), np.uint8)
        return np.maximum(codes.astype("int32") - 31, 0)

    return encoded(False), encoded(True)


def _windows(text: np.ndarray, starts: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    places = starts[:, None] + np.arange(context)
    return text[places], text[places + 1]


def _transformer(context: int, width: int, depth: int) -> keras.Model:
    characters = keras.Input((context,), dtype="int32")
    positions = keras.ops.cumsum(keras.ops.ones_like(characters), axis=1) - 1
    x = layers.Embedding(_ALPHABET, width, name="characters")(characters)
    x += layers.Embedding(context, width, name="positions")(positions)
    for _ in range(depth):
        attention = layers.MultiHeadAttention(width // _HEAD_WIDTH, _HEAD_WIDTH)
        normalised = layers.LayerNormalization()(x)
        x += attention(normalised, normalised, use_causal_mask=True)
        hidden = layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x))
        x += layers.Dense(width)(hidden)
    logits = layers.Dense(_ALPHABET, name="logits")(layers.LayerNormalization()(x))
    return keras.Model(characters, logits)


def text_transformer(
    width: int = 48, depth: int = 2, context: int = 32, batch_size: int = 32
) -> Problem:
    """A character model. A run has 30 epochs of 20 steps, on windows drawn afresh for each step.

    The text differs a little between versions of Python, and so do the losses.

    Args:
        width: Of the model, a multiple of 16. Each head takes 16.
        depth: The number of blocks.
        context: The characters in a window.
        batch_size: The windows in a batch.
    """
    for name, value in {"depth": depth, "context": context, "batch_size": batch_size}.items():
        checks.integer(name, value)
    if checks.integer("width", width) % _HEAD_WIDTH:
        raise ValueError(f"`width` must be a multiple of {_HEAD_WIDTH}. Received: width={width}")
    train, held_out = _corpus()
    if context >= len(held_out):
        raise ValueError(f"`context` must be below {len(held_out)}. Received: context={context}")

    def batches(seed: int, batch_size: int = batch_size) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        random = np.random.default_rng(seed)
        while True:
            yield _windows(train, random.integers(len(train) - context, size=batch_size), context)

    starts = np.linspace(0, len(held_out) - context - 1, _VALIDATION_WINDOWS, dtype=int)
    return Problem(
        name="text-transformer",
        build_model=functools.partial(_transformer, context, width=width, depth=depth),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        train=batches,
        validation=_windows(held_out, starts, context),
        steps_per_epoch=20,
        epochs=30,
    )
