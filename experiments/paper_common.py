"""The comparison behind Figures 1 to 3 of the Adam paper, which plot the training loss."""

import keras
from common import panels

from keras_optim import studies


def compare_and_plot(experiment, title, data, layers, optimizers, epochs, rates, name=None):
    source, train, validation = data
    classes = int(max(train[1].max(), validation[1].max())) + 1
    problem = studies.Problem(
        name=f"{title}, {source}",
        build_model=lambda: keras.Sequential([keras.Input(train[0].shape[1:]), *layers(classes)]),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        train=train,
        validation=validation,
        batch_size=128,
        epochs=epochs,
    )
    result = experiment.study(studies.compare, optimizers, problem, learning_rates=rates)
    figure, axes = panels(f"{problem.name}: training", "Validation")
    findings = {}
    for panel, metric in zip(axes, ("epoch_loss", "val_loss"), strict=True):
        for arm in result.table.index:
            curve = result.curves(arm, metric).mean(axis=1).to_numpy()
            panel.plot(range(1, len(curve) + 1), curve, ".-", label=arm)
            findings[f"{arm} {metric}"] = curve[-1]
        panel.set(xlabel="epoch", ylabel="loss")
        panel.locator_params("x", integer=True)
    axes[0].legend()
    experiment.finish(figure, name, **findings)
