"""Figure 2: on two hidden layers of 1,000 ReLUs with dropout, does Adam lead?"""

import keras
import paper_data
from common import Experiment
from paper_common import compare_and_plot

experiment = Experiment(__file__, __doc__, **paper_data.image_flags("mnist"))


def layers(classes):
    yield from (keras.layers.Flatten(), keras.layers.Dropout(0.2))
    for _ in range(2):
        yield from (keras.layers.Dense(1000, "relu"), keras.layers.Dropout(0.5))
    yield keras.layers.Dense(classes)


optimizers = ["adam", "nesterov", "adagrad", "rmsprop"][: 2 if experiment.quick else None]
data = paper_data.images(experiment, rows=2_560)
epochs = 200 if experiment.flags.paper else 4
compare_and_plot(experiment, "Dense", data, layers, optimizers, epochs, [1e-3, 3e-3, 1e-2])
