"""What does bias correction do to Adam, and can warm-up or a schedule stand in for it?"""

import real_problems
from common import Experiment

from keras_optim import studies

experiment = Experiment(__file__, __doc__, **real_problems.LARGE_FLAGS)
if experiment.flags.large:
    problem = real_problems.large_transformer(experiment)
    options = {"modes": ["both", "none"], "schedules": "linear", "warmup": 60, "seeds": 3}
else:
    problem, rates = "digits-vae", [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1]
    options = {"controls": True, "learning_rates": rates, "seeds": 5}
result = experiment.study(studies.ablate, problem, **options)
losses = result.table["val_loss"]
experiment.finish(result.figure(), "ablation_large" * experiment.flags.large, **losses)
