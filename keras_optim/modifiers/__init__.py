"""Optimizers that wrap another one's rule. The two are traced as one graph."""

import keras

from keras_optim.modifiers.cautious import Cautious
from keras_optim.modifiers.centralized import Centralized
from keras_optim.modifiers.lookahead import Lookahead
from keras_optim.modifiers.swa import SWA

#: Every modifier by its lower-case name, for the command line.
MODIFIERS = {
    cls.__name__.lower(): keras.saving.register_keras_serializable("keras_optim")(cls)
    for cls in (Lookahead, SWA, Cautious, Centralized)
}
