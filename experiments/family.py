"""How does the Adam family compare on the digits VAE, and does correction matter for each?"""

import numpy as np
from common import Experiment, panels

from keras_optim import studies

experiment = Experiment(__file__, __doc__)
switchable = ["adam", "adamw", "adamax", "nadam", "adabelief", "yogi", "lamb", "ademamix"]
others = ["radam", "adam:amsgrad=true", "lion"]
if experiment.quick:
    switchable, others = switchable[:1], others[:1]
arms = {name: name for name in switchable + others}
arms |= {f"{name} uncorrected": f"{name}:bias_correction=false" for name in switchable}
result = experiment.study(
    studies.compare, arms, "digits-vae", learning_rates=[3e-3, 1e-2, 3e-2], seeds=5
)

figure, axes = panels("Loss at each one's best rate", "Uncorrected − corrected")
table, findings = result.table, {}
for offset, suffix, names in [(-0.12, "", switchable + others), (0.12, " uncorrected", switchable)]:
    rows = table.loc[[name + suffix for name in names]]
    margins = rows["val_loss_high"] - rows["val_loss"]
    label = suffix.strip() or "as published"
    axes[0].errorbar(
        rows["val_loss"], np.arange(len(names)) + offset, xerr=margins, fmt="o", label=label
    )
for index, name in enumerate(switchable):
    gap = result.difference(f"{name} uncorrected", name, comparisons=len(switchable))
    axes[1].errorbar(gap.mean, index, xerr=gap.high - gap.mean, fmt="o", color="0.25")
    findings |= {f"{name}/gap": gap.mean, f"{name}/margin": gap.high - gap.mean}
axes[1].axvline(0, color="0.5", linewidth=1)
for panel in axes:
    panel.set_yticks(range(len(switchable + others)), switchable + others)
    panel.set(xlabel="validation loss", ylim=(len(switchable + others) - 0.5, -0.5))
figure.legend(loc="outside lower center", ncols=2)
experiment.finish(figure, **findings)
