"""The data of the Adam paper's experiments, and real stand-ins for where it can't be downloaded."""

import keras
import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from keras_optim.problems import digits

PAPER_SIZE = {"action": "store_true", "help": "the paper's sizes, which want a GPU"}


def image_flags(default):
    choices = ["mnist", "cifar10", "fashion_mnist"]
    return {"data": {"choices": choices, "default": default}, "paper": PAPER_SIZE}


def images(experiment, rows):
    """A name, then training and validation pairs. Pixels lie in [0, 1], with channels last."""
    if experiment.quick:
        return "digits", *((x[:100].reshape(-1, 8, 8, 1), y[:100]) for x, y in digits.split())
    name = experiment.flags.data
    pairs = getattr(keras.datasets, name).load_data()
    limits = (None, None) if experiment.flags.paper else (rows, 1000)
    return name, *(
        (
            (x[:n] / np.float32(255)).reshape(
                -1, *x.shape[1:3], x[0].size // np.prod(x.shape[1:3])
            ),
            y[:n].ravel(),
        )
        for (x, y), n in zip(pairs, limits, strict=True)
    )


def bag_of_words(experiment, rows, words=10_000):
    """A name, then training and validation pairs. A feature says whether a word occurs."""
    if experiment.quick:
        return "digits", *((x[:100] > 0.5, y[:100]) for x, y in digits.split())
    if path := experiment.flags.texts:
        lines = [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        if bad := [line for line in lines if "\t" not in line]:
            raise SystemExit(
                f"{path}: a line needs a label, a tab and a text, unlike {bad[0][:40]!r}"
            )
        labels, texts = zip(*(line.split("\t", 1) for line in lines), strict=True)
        name, labels = (
            path.stem,
            np.unique([label.strip() for label in labels], return_inverse=True)[1],
        )
    else:
        (reviews, labels), _ = keras.datasets.imdb.load_data(num_words=words)
        name, texts = "imdb", [" ".join(f"w{word}" for word in review) for review in reviews]
    chosen = np.random.default_rng(0).permutation(len(texts))[
        : None if experiment.flags.paper else rows
    ]
    x = CountVectorizer(binary=True, max_features=words, dtype=np.uint8).fit_transform(texts)
    x, y, cut = x[chosen].toarray(), labels[chosen], len(chosen) * 4 // 5
    return name, (x[:cut], y[:cut]), (x[cut:], y[cut:])
