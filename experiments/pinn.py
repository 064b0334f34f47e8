"""Which trains a physics-informed net best: Adam, Adam and then L-BFGS, or SOAP?

The net solves u″ + 64·u = 0 on [0, 1], with u(0) = 1 and u′(0) = 0, whose solution is cos(8·t).
"""

import time

import keras
import numpy as np
from common import Experiment, panels
from keras import ops

import keras_optim

experiment = Experiment(__file__, __doc__)
STEPS, SEEDS = (4, 1) if experiment.quick else (2000, 3)
FREQUENCY = 8.0
times = np.linspace(0, 1, 128, dtype="float32")[:, None]


class Oscillator(keras.Model):
    """Returns the equation's residual. The starting conditions are built into the solution."""

    def __init__(self):
        super().__init__()
        self.dense = [keras.layers.Dense(width) for width in (32, 32, 1)]
        for layer, inputs in zip(self.dense, (1, 32, 32), strict=True):
            layer.build((None, inputs))

    def solution(self, t):
        """u and u″. Carrying the derivatives through the layers works on every backend."""
        value, first, second = 6 * t - 3, 6 * ops.ones_like(t), ops.zeros_like(t)
        for layer in self.dense:
            value, first, second = layer(value), first @ layer.kernel, second @ layer.kernel
            if layer is not self.dense[-1]:
                value = ops.tanh(value)
                slope = 1 - value**2
                first, second = slope * first, slope * (second - 2 * value * first**2)
        # u = 1 + t²·net(t)
        return 1 + t**2 * value, 2 * value + 4 * t * first + t**2 * second

    def call(self, t):
        u, curvature = self.solution(t)
        return u + curvature / FREQUENCY**2


def fit(model, make, steps):
    schedule = keras.optimizers.schedules.CosineDecay(1e-2, steps)
    model.compile(make(schedule), "mse")
    repeated = np.tile(times, (steps, 1))
    model.fit(repeated, 0 * repeated, len(times), shuffle=False, verbose=0)


def adam_then_lbfgs(model):
    fit(model, keras_optim.Adam, STEPS // 2)
    keras_optim.minimize(model, times, 0 * times, max_iterations=STEPS // 2, verbose=0)


ways = {
    "Adam": lambda model: fit(model, keras_optim.Adam, STEPS),
    "Adam then minimize": adam_then_lbfgs,
    "SOAP": lambda model: fit(model, keras_optim.SOAP, STEPS),
}
figure, [axes] = panels("Error of the first seed's solution")
findings = {}
for name, train in ways.items():
    rows = []
    for seed in range(SEEDS):
        keras.utils.set_random_seed(seed)
        model, start = Oscillator(), time.perf_counter()
        train(model)
        seconds, loss = time.perf_counter() - start, model.evaluate(times, 0 * times, verbose=0)
        solved = ops.convert_to_numpy(model.solution(ops.convert_to_tensor(times))[0])
        errors = abs(solved - np.cos(FREQUENCY * times))[:, 0]
        rows.append((loss, errors.max(), seconds))
        if seed == 0:
            axes.semilogy(times[1:, 0], errors[1:], label=name)
    experiment.log(name, loss=[row[0] for row in rows])
    labels = (f"{name}/{each}" for each in ("loss", "largest error", "seconds"))
    findings |= dict(zip(labels, np.median(rows, axis=0), strict=True))
axes.set(xlabel="t", ylabel="|u − cos(8·t)|")
axes.legend()
experiment.finish(figure, **findings)
