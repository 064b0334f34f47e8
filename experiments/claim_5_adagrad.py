"""Does Adagrad suit convex, sparse problems? Do its steps die out, unlike RMSprop's?

And does either leave a local minimum?
"""

import keras
import numpy as np
from common import Experiment, descend, draw_paths, panels
from landscapes import SHALLOW_MINIMUM

import keras_optim
from keras_optim import studies

experiment = Experiment(__file__, __doc__)
random = np.random.default_rng(0)
# Feature i is present with probability 1/i, as words are in text.
x = (random.random((6000, 500)) < 1 / np.arange(1, 501)).astype("float32")
y = x @ random.normal(size=(500, 1)) + 0.1 * random.normal(size=(6000, 1))
problem = studies.Problem(
    name="sparse least squares",
    build_model=lambda: keras.Sequential([keras.Input((500,)), keras.layers.Dense(1)]),
    loss="mse",
    train=(x[:5000], y[:5000]),
    validation=(x[5000:], y[5000:]),
    batch_size=50,
    epochs=5,
)
rates = [0.01, 0.03, 0.1, 0.3, 1]
result = experiment.study(
    studies.compare, ["adagrad", "rmsprop", "sgd"], problem, learning_rates=rates
)
findings = {f"{name} sparse loss": loss for name, loss in result.table["val_loss"].items()}

figure, axes = panels(
    "Sparse least squares", "Steps under a constant gradient", "In a local minimum"
)
for name in result.table.index:
    axes[0].semilogy(result.curves(name).mean(axis=1), label=name)
paths, steps = {}, 20 if experiment.quick else 1000
for name, cls in [("adagrad", keras_optim.Adagrad), ("rmsprop", keras_optim.RMSprop)]:
    sizes = -np.diff(descend(cls(0.05), lambda _: 1.0, 0.0, steps)) / 0.05
    axes[1].loglog(range(1, steps + 1), sizes, label=name)
    path = paths[name] = descend(cls(0.05), SHALLOW_MINIMUM.gradient, (-2.6, 1), steps)
    findings |= {f"{name} last step over rate": sizes[-1], f"{name} final w1": path[-1, 0]}
    experiment.log(name, step_size=sizes, loss=SHALLOW_MINIMUM.loss(path.T))
for panel, label in zip(axes[:2], ("validation loss", "step ÷ rate"), strict=True):
    panel.set(xlabel="step", ylabel=label)
    panel.legend()
draw_paths(axes[2], SHALLOW_MINIMUM.loss, paths, (-3, 0.5), (-1.2, 1.2))
experiment.finish(figure, **findings)
