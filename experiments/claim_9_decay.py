"""Do step, exponential and 1/t decay help momentum more than they help Adam?"""

import numpy as np
from common import Experiment, panels
from scipy import stats

from keras_optim import studies

experiment = Experiment(__file__, __doc__)
decays = ["step", "exponential", "inverse_time"]
result = experiment.study(
    studies.compare,
    ["momentum", "adam"],
    "digits-vae",
    schedules=["constant", *decays],
    learning_rates=[3e-3, 1e-2, 3e-2],
    seeds=5,
)

figure, [panel] = panels("Loss with decay − loss at a constant rate")
gains, findings = {}, {}
for offset, name in [(-0.2, "momentum"), (0.2, "adam")]:
    constant, *decayed = (
        result.choices[f"{name} schedule={s}"].scores for s in ["constant", *decays]
    )
    gains[name] = np.array(decayed) - constant
    panel.bar(np.arange(3) + offset, gains[name].mean(axis=1), 0.38, label=name, alpha=0.7)
    panel.plot(np.arange(3) + offset, gains[name], ".", color="0.2", markersize=4)
    findings |= {
        f"{name} {d}": gain for d, gain in zip(decays, gains[name].mean(axis=1), strict=True)
    }
panel.set_xticks(range(3), decays)
panel.set_ylabel("below 0, decay helps; dots are seeds")
panel.legend()
if not experiment.quick:
    contrast = (gains["momentum"] - gains["adam"]).mean(axis=0)
    low, high = stats.ttest_1samp(contrast, 0).confidence_interval()
    findings |= {"momentum minus adam/low": low, "momentum minus adam/high": high}
experiment.finish(figure, **findings)
