"""Do unequal feature scales make gradient descent zigzag, and does standardising stop it?"""

import numpy as np
from common import Experiment, descend, draw_paths, panels, steps_until

import keras_optim

experiment = Experiment(__file__, __doc__)
raw = np.random.default_rng(0).normal(size=(500, 2)) * [1, 6]
figure, axes = panels("Features with scales 1 and 6", "Standardised")
findings = {}
for panel, name, x in [(axes[0], "raw", raw), (axes[1], "standardised", raw / raw.std(axis=0))]:
    # Least squares with the optimum at 0, at the rate that converges fastest.
    curvature = x.T @ x / len(x)
    optimizer = keras_optim.SGD(2 / np.trace(curvature))
    path = descend(optimizer, curvature.dot, [-4, 1], 30 if experiment.quick else 200)

    def loss(w, curvature=curvature):
        return 0.5 * np.einsum("i...,ij,j...", w, curvature, w)

    losses = loss(path.T)
    moves = np.diff(path, axis=0)[losses[:-1] > 1e-4 * losses[0]]
    findings[f"{name} steps to 1e-4"] = steps_until(losses < 1e-4 * losses[0])
    findings[f"{name} path over distance"] = np.linalg.norm(moves, axis=1).sum() / np.hypot(4, 1)
    experiment.log(name, loss=losses)
    draw_paths(panel, loss, {"gradient descent": path}, (-4.5, 1.5), (-2, 2))
experiment.finish(figure, **findings)
