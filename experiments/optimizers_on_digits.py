"""How do full-batch descent and the six classic optimizers train on the digits?"""

from common import Experiment, panels

from keras_optim import problems, studies

experiment = Experiment(__file__, __doc__)
rates = [1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1]
names = ["sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam"]
minibatch = experiment.study(studies.compare, names, "digits-classifier", learning_rates=rates)
full_batch = experiment.study(
    studies.compare,
    {"full-batch descent": "sgd", "full-batch momentum": "momentum"},
    problems.digits_classifier(batch_size=None),
    learning_rates=rates[3:],
)

figure, axes = panels("Training loss at each one's best rate", "Validation loss")
for panel, metric in zip(axes, ("epoch_loss", "val_loss"), strict=True):
    for result, name in [
        *((minibatch, name) for name in names),
        (full_batch, "full-batch descent"),
    ]:
        curve = result.curves(name, metric).mean(axis=1)
        panel.plot(range(1, len(curve) + 1), curve, label=name)
    panel.set(xlabel="epoch", yscale="log")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
experiment.finish(figure, **minibatch.table["val_loss"], **full_batch.table["val_loss"])
