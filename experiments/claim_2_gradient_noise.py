"""Are minibatch gradients noisy estimates of the full one, and does momentum average that down?"""

import numpy as np
from common import Experiment, descend, panels

import keras_optim
from keras_optim.problems import digits

experiment = Experiment(__file__, __doc__)
(images, labels), _ = digits.split()
random = np.random.default_rng(0)


def gradient(rows):
    """Softmax regression, held at zero weights so that the full gradient stays the same."""
    return (images[rows].T @ (0.1 - np.eye(10)[labels[rows]])).ravel() / len(rows)


full = gradient(np.arange(len(images)))
steps = 80 if experiment.quick else 2000
figure, [panel] = panels("Error of the gradient estimate, batch of 32")
findings = {}
for momentum in (0.0, 0.9):
    # With a rate of 1 − ρ, a step is minus the estimate of the gradient.
    optimizer = keras_optim.SGD(1 - momentum, momentum)
    path = descend(optimizer, lambda _: gradient(random.choice(len(images), 32)), 0 * full, steps)
    errors = (-np.diff(path, axis=0) - full) / np.linalg.norm(full)
    sizes = np.linalg.norm(errors, axis=1)
    findings[f"error at momentum {momentum}"] = np.sqrt(np.mean(sizes[50:] ** 2))
    findings[f"bias at momentum {momentum}"] = np.linalg.norm(errors[50:].mean(axis=0))
    experiment.log(f"momentum {momentum}", relative_error=sizes)
    panel.plot(sizes[:300], label=f"momentum {momentum}", linewidth=1)
predicted = findings["error at momentum 0.0"] * np.sqrt(0.1 / 1.9)
panel.axhline(predicted, color="0.3", linestyle="--", label="theory for 0.9")
panel.set(xlabel="step", ylabel="error ÷ norm of the full gradient", ylim=(0, 3.1))
panel.legend(ncols=2, fontsize=9, loc="upper center")
experiment.finish(figure, **findings, predicted=predicted)
