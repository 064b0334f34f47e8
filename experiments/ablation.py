"""What does bias correction do to Adam, and can warm-up or a schedule stand in for it?"""

from common import Experiment

from keras_optim import studies

experiment = Experiment(__file__, __doc__)
result = experiment.study(studies.ablate, "digits-vae", controls=True, seeds=5)
experiment.finish(result.figure(), **result.table["val_loss"])
