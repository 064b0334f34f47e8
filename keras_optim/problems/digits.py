"""Problems on the UCI handwritten digits of Alpaydin and Kaynak: 1,797 images of 8 × 8 pixels."""

import keras
import numpy as np
from sklearn.datasets import load_digits

from keras_optim.problems.vae import VariationalAutoencoder
from keras_optim.studies.plan.problem import Problem

Split = tuple[np.ndarray, np.ndarray]


def split() -> tuple[Split, Split]:
    """1,500 images with their labels for training and 297 for validation, with pixels in [0, 1]."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(images))
    images, labels = (images[order] / 16).astype("float32"), labels[order].astype("int32")
    return (images[:1500], labels[:1500]), (images[1500:], labels[1500:])


def _autoencoder(hidden: int = 128, latent: int = 8) -> keras.Model:
    return VariationalAutoencoder(pixels=64, hidden=hidden, latent=latent)


def digits_vae() -> Problem:
    (train, _), (validation, _) = split()
    return Problem(
        name="digits-vae",
        build_model=_autoencoder,
        loss=VariationalAutoencoder.reconstruction_loss,
        train=(train, train),
        validation=(validation, validation),
        batch_size=100,
        epochs=30,
    )


def _classifier(width: int = 64) -> keras.Model:
    return keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(width, "relu"), keras.layers.Dense(10)]
    )


def digits_classifier(batch_size: int | None = 100) -> Problem:
    train, validation = split()
    return Problem(
        name="digits-classifier",
        build_model=_classifier,
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        train=train,
        validation=validation,
        batch_size=batch_size,
        epochs=22,
    )
