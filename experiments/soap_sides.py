"""What does SOAP lose by leaving a long side, such as a vocabulary, unrotated?"""

import keras
import numpy as np
from common import Experiment

import keras_optim
from keras_optim import studies
from keras_optim.problems import corpus

experiment = Experiment(__file__, __doc__)
WORDS, COUNT = (400, 600) if experiment.quick else (1000, 80_000)
windows = np.lib.stride_tricks.sliding_window_view(corpus.subwords(None, COUNT, WORDS), 4)
train, validation = np.split(windows, [COUNT * 19 // 20])


def build():
    hidden = [keras.layers.Flatten(), keras.layers.Dense(64, "relu"), keras.layers.Dense(WORDS)]
    return keras.Sequential(
        [keras.Input((3,), dtype="int32"), keras.layers.Embedding(WORDS, 32), *hidden]
    )


problem = studies.Problem(
    name="the next of 1,000 subwords",
    build_model=build,
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    train=(train[:, :3], train[:, 3]),
    validation=(validation[:, :3], validation[:, 3]),
    batch_size=256,
    epochs=1,
)
arms = {"default": keras_optim.SOAP(), "every side": keras_optim.SOAP(max_precondition_dim=10_000)}
result = experiment.study(studies.compare, arms, problem, schedules="linear", warmup=30, seeds=3)
columns = result.table[["val_loss", "state_bytes", "seconds_per_step"]].stack()
experiment.finish(result.figure(), **{"/".join(key): value for key, value in columns.items()})
