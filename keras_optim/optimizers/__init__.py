"""One file for each algorithm: its formula, its slots and its rule."""

import keras

from keras_optim.optimizers.adabelief import AdaBelief
from keras_optim.optimizers.adadelta import Adadelta
from keras_optim.optimizers.adafactor import Adafactor
from keras_optim.optimizers.adagrad import Adagrad
from keras_optim.optimizers.adam import Adam
from keras_optim.optimizers.adamax import Adamax
from keras_optim.optimizers.adamw import AdamW
from keras_optim.optimizers.ademamix import AdEMAMix
from keras_optim.optimizers.ftrl import Ftrl
from keras_optim.optimizers.lamb import Lamb
from keras_optim.optimizers.lars import LARS
from keras_optim.optimizers.lion import Lion
from keras_optim.optimizers.muon import Muon
from keras_optim.optimizers.nadam import Nadam
from keras_optim.optimizers.prodigy import Prodigy
from keras_optim.optimizers.radam import RAdam
from keras_optim.optimizers.rmsprop import RMSprop
from keras_optim.optimizers.schedule_free import ScheduleFreeAdamW
from keras_optim.optimizers.sgd import SGD, Momentum, Nesterov
from keras_optim.optimizers.soap import SOAP
from keras_optim.optimizers.yogi import Yogi

#: Every optimizer by its lower-case name, for the command line and the shared tests.
BY_NAME = {
    cls.__name__.lower(): keras.saving.register_keras_serializable("keras_optim")(cls)
    for cls in (
        *(SGD, Momentum, Nesterov, Adagrad, RMSprop, Adadelta, Lion, LARS),
        *(Adam, AdamW, Adamax, Nadam, RAdam, AdaBelief, Yogi, Lamb, AdEMAMix),
        *(Muon, SOAP, ScheduleFreeAdamW, Adafactor, Prodigy, Ftrl),
    )
}
