"""The problems on which optimizers are compared at length. An epoch is how often one validates."""

import os

import keras
import paper_data
from keras import layers
from sklearn.datasets import make_friedman1

from keras_optim import problems, studies

CACHE = "JAX_COMPILATION_CACHE_DIR"
LARGE_FLAGS = {
    "large": {"action": "store_true", "help": "use the transformer of 17 million weights"},
    "text": {"metavar": "FOLDER", "help": "for --large (default: the installed Python source)"},
}
FLAGS = {
    "width": {"type": int, "default": 32, "help": "of the transformer"},
    **LARGE_FLAGS,
    **paper_data.image_flags("fashion_mnist"),
}


def transformer(experiment):
    if experiment.quick:
        return problems.text_transformer(width=16, depth=1, context=8, batch_size=8)
    return problems.text_transformer(experiment.flags.width, batch_size=16)


def large_transformer(experiment):
    if keras.config.backend() == "jax":
        import jax

        # The workers and this process then compile each step only once between them.
        os.environ.setdefault(CACHE, str(experiment.flags.output.resolve() / "jax-cache"))
        jax.config.update(CACHE.lower(), os.environ[CACHE])
    quick = {"width": 64, "depth": 1, "context": 8, "batch_size": 2, "steps": 60}
    sizes = quick if experiment.quick else {}
    return problems.text_transformer(size="large", folder=experiment.flags.text, **sizes)


def convolutional(experiment):
    source, train, validation = paper_data.images(experiment, rows=60_000, held_out=1_000)

    def build():
        convolutions = [layers.Conv2D(n, 3, 2, "same", activation="relu") for n in (16, 32)]
        head = [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10)]
        return keras.Sequential([keras.Input(train[0].shape[1:]), *convolutions, *head])

    return studies.Problem(
        name=f"convolutional net, {source}",
        build_model=build,
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        train=train,
        validation=validation,
        batch_size=64,
        steps_per_epoch=30,
        epochs=20,
    )


def tabular(experiment):
    """Friedman's first regression problem (1991): five of twenty columns matter."""
    x, y = make_friedman1(42_000, n_features=20, noise=0.3, random_state=0)
    x, y = (x - x.mean(axis=0)) / x.std(axis=0), (y[:, None] - y.mean()) / y.std()

    def build():
        hidden = [layers.Dense(64, "relu") for _ in range(3)]
        return keras.Sequential([keras.Input((20,)), *hidden, layers.Dense(1)])

    return studies.Problem(
        name="tabular net",
        build_model=build,
        loss="mse",
        train=(x[:40_000], y[:40_000]),
        validation=(x[40_000:], y[40_000:]),
        batch_size=128,
        steps_per_epoch=50,
        epochs=20,
    )


BY_NAME = {each.__name__: each for each in (transformer, convolutional, tabular)}
