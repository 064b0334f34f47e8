"""Are the raw moments biased by `1 − βᵗ`, and does correction remove that and the overshoot?"""

import keras
import numpy as np
from common import Experiment, panels

import keras_optim

experiment = Experiment(__file__, __doc__)
weight_count, steps = (1000, 15) if experiment.quick else (200_000, 100)
t = np.arange(1, steps + 1)
figure, axes = panels("Mean moment ÷ what it estimates", "Mean step ÷ rate")
findings = {}
for mode in ("both", "none"):
    # Each weight is one more sample of a gradient with mean 1 and mean square 1.25.
    random, weights = np.random.default_rng(0), keras.Variable(np.zeros(weight_count, "float32"))
    optimizer, means = keras_optim.Adam(1.0, bias_correction=mode), []
    for _ in t:
        optimizer.apply([random.normal(1, 0.5, weight_count).astype("float32")], [weights])
        slots = optimizer.slots(weights)
        means.append([each.numpy().mean(dtype=float) for each in (*slots.values(), weights)])
    first, second, position = np.transpose(means)
    sizes = -np.diff(position, prepend=0)
    findings[f"largest step with {mode}"] = sizes.max()
    experiment.log(mode, first_moment=first, second_moment=second, step_size=sizes)
    axes[1].plot(t, sizes, label=f"bias_correction={mode}")

for name, share, beta in [("m", first, 0.9), ("v", second / 1.25, 0.999)]:
    [line] = axes[0].loglog(t, 1 - beta**t, label=f"1 − {beta}ᵗ")
    axes[0].plot(t, share, ".", color=line.get_color(), label=f"raw {name}")
    findings[f"largest error of corrected {name}"] = np.abs(share / (1 - beta**t) - 1).max()
for panel in axes:
    panel.set_xlabel("step")
    panel.legend()
experiment.finish(figure, **findings)
