"""One step of each optimizer on five weights, with the loss `Σ eᵢ²` and `eᵢ = xᵢ·wᵢ − yᵢ`."""

import numpy as np
from common import Experiment, descend, panels

import keras_optim

experiment = Experiment(__file__, __doc__)
x, y, start = np.array([1, 2, 0.5, 3, 0.1]), np.array([2, 1, 1, 2, -1]), np.ones(5)
gradient = 2 * (x * start - y) * x
steps = {
    "gradient descent": (keras_optim.SGD(0.1), gradient),
    "SGD on sample 2": (keras_optim.SGD(0.1), gradient * (np.arange(5) == 1)),
    "momentum": (keras_optim.Momentum(0.1), gradient),
    "Nesterov": (keras_optim.Nesterov(0.1), gradient),
    "Adagrad": (keras_optim.Adagrad(0.1), gradient),
    "RMSprop": (keras_optim.RMSprop(0.1), gradient),
    "Adam": (keras_optim.Adam(0.1), gradient),
    "Adam, uncorrected": (keras_optim.Adam(0.1, bias_correction=False), gradient),
}

figure, [panel] = panels("The first step of each weight")
figure.set_figwidth(8)
print("| | Δw₁ | Δw₂ | Δw₃ | Δw₄ | Δw₅ |\n|---|---|---|---|---|---|")
print("| the gradient |", " | ".join(f"{value:.3f}" for value in gradient), "|")
for index, (name, (optimizer, seen)) in enumerate(steps.items()):
    change = descend(optimizer, lambda _, seen=seen: seen, start, 1)[1] - start
    print(f"| {name} |", " | ".join(f"{value:.3f}" for value in change), "|")
    experiment.log(name, change=change)
    panel.bar(np.arange(5) + (index - 3.5) / 10, change, 0.1, label=name)
panel.set_xticks(range(5), ["w₁", "w₂", "w₃", "w₄", "w₅"])
figure.legend(loc="outside right center")
experiment.finish(figure)
