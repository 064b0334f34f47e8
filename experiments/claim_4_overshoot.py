"""Does momentum overshoot, Nesterov less so, and does RMSprop even out progress across weights?"""

from common import Experiment, descend, draw_paths, panels
from landscapes import RAVINE

import keras_optim

experiment = Experiment(__file__, __doc__)
figure, axes = panels("The distance to the minimum of w²/2", "The first 20 steps in a ravine")
findings, paths = {}, {}
for name, cls in [("momentum", keras_optim.Momentum), ("nesterov", keras_optim.Nesterov)]:
    path = descend(cls(0.1), lambda w: w, 1.0, 20 if experiment.quick else 80)
    findings[f"{name} overshoot"] = -path.min()
    experiment.log(name, weight=path)
    axes[0].plot(path, label=name)
axes[0].set(xlabel="step", ylabel="w")
axes[0].legend()

for name, optimizer in [
    ("descent", keras_optim.SGD(0.002)),
    ("rmsprop", keras_optim.RMSprop(0.03)),
]:
    path = paths[name] = descend(optimizer, RAVINE.gradient, RAVINE.start, 20)
    flat, steep = abs(path[-1] - path[0])
    findings[f"{name} steep over flat progress"] = steep / flat
    experiment.log(name, loss=RAVINE.loss(path.T))
draw_paths(axes[1], RAVINE.loss, paths, (-4.3, -2.5), (-0.2, 1.2))
experiment.finish(figure, **findings)
