"""Is RMSprop with momentum the same as Adam? One rescales and then averages; Adam, the reverse."""

import numpy as np
from common import Experiment, descend, panels

import keras_optim

experiment = Experiment(__file__, __doc__)
figure, [panel] = panels("The gradient leaps from 1 to 30, once")
gradients = np.ones(100)
gradients[60] = 30
sizes = {}
for name, optimizer in [
    # The same rates of decay, the same steady step, and no correction in either.
    ("rmsprop with momentum", keras_optim.RMSprop(0.1, rho=0.9, momentum=0.9)),
    ("adam", keras_optim.Adam(1.0, beta_2=0.9, bias_correction=False)),
]:
    feed = iter(gradients)
    sizes[name] = -np.diff(descend(optimizer, lambda _, feed=feed: next(feed), 0.0, len(gradients)))
    experiment.log(name, step_size=sizes[name])
    panel.plot(range(1, 101), sizes[name], label=name)
panel.set(xlabel="step", ylabel="step size", ylim=(0, 1.3))
panel.legend(loc="lower left")
experiment.finish(
    figure,
    **{f"{name} before the leap": size[59] for name, size in sizes.items()},
    **{f"{name} at the leap": size[60] for name, size in sizes.items()},
)
