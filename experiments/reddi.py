"""Does Adam go the wrong way on the counterexample of Reddi et al. (2018), and AMSGrad not?

The gradient is 1010 when t mod 101 = 1 and −10 otherwise, so on [−1, 1] the best point is −1.
"""

import keras
import numpy as np
from common import Experiment, panels

import keras_optim

experiment = Experiment(__file__, __doc__)
periods, periods_per_epoch = (1, 1) if experiment.quick else (2000, 20)
slopes = np.tile(np.where(np.arange(101) == 0, 1010, -10), periods_per_epoch).astype("float32")
figure, [panel] = panels("The position at the end of a period")
findings = {}


def rate(step):
    return 0.5 / keras.ops.sqrt(step + 1)


for name, amsgrad in [("adam", False), ("amsgrad", True)]:
    # The model's output, slope × x, is its loss.
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    layer.kernel.constraint = lambda x: keras.ops.clip(x, -1, 1)
    optimizer = keras_optim.Adam(rate, beta_2=0.99, amsgrad=amsgrad)
    model.compile(optimizer, lambda _, output: output, steps_per_execution=101)
    path = []
    for _ in range(periods // periods_per_epoch):
        model.fit(slopes[:, None], slopes, batch_size=1, shuffle=False, verbose=0)
        path.append(layer.kernel.numpy().item())
    findings[f"{name} final position"] = path[-1]
    experiment.log(name, position=path)
    panel.plot(len(slopes) * np.arange(1, len(path) + 1), path, label=name)
panel.set(xlabel="step", ylabel="x (the best is −1)", ylim=(-1.1, 1.1))
panel.locator_params("x", nbins=4)
panel.legend()
experiment.finish(figure, **findings)
