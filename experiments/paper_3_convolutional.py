"""Figure 3: on a convolutional net, do Adam and Nesterov end well ahead of Adagrad?"""

import keras
import paper_data
from common import Experiment
from paper_common import compare_and_plot

experiment = Experiment(__file__, __doc__, **paper_data.image_flags("cifar10"))
narrowing = 1 if experiment.flags.paper else 8


def layers(classes):
    for channels in (64, 64, 128):
        yield keras.layers.Conv2D(channels // narrowing, 5, padding="same", activation="relu")
        yield keras.layers.MaxPooling2D(3, strides=2, padding="same")
    yield from (keras.layers.Flatten(), keras.layers.Dense(1000 // narrowing, "relu"))
    yield from (keras.layers.Dropout(0.5), keras.layers.Dense(classes))


optimizers = ["adam", "adagrad", "nesterov"][: 2 if experiment.quick else None]
data = paper_data.images(experiment, rows=2_560)
epochs = 45 if experiment.flags.paper else 5
compare_and_plot(experiment, "Convolutional", data, layers, optimizers, epochs, [3e-3, 1e-2, 3e-2])
