"""Figure 1, left: on L2 logistic regression, are Adam and Nesterov level, and ahead of Adagrad?"""

import keras
import paper_data
from common import Experiment
from paper_common import compare_and_plot

import keras_optim

experiment = Experiment(__file__, __doc__, **paper_data.image_flags("mnist"))


def layers(classes):
    penalty = keras.regularizers.L2(1e-4)
    return [keras.layers.Flatten(), keras.layers.Dense(classes, kernel_regularizer=penalty)]


def root_decay(step):
    return 1 / keras.ops.sqrt(step + 1)


# Adagrad's steps shrink like 1/√t by themselves.
optimizers = [keras_optim.Adam(root_decay), keras_optim.Nesterov(root_decay), keras_optim.Adagrad()]
data = paper_data.images(experiment, rows=10_000)
epochs = 45 if experiment.flags.paper else 10
compare_and_plot(experiment, "Logistic", data, layers, optimizers, epochs, [0.03, 0.1, 0.3])
