"""Is the rate that `find_learning_rate` suggests as good as the best of a grid, after 600 steps?"""

import itertools

import keras
import numpy as np
from common import Experiment, panels
from keras import layers

import keras_optim
from keras_optim.problems import digits, text_transformer

experiment = Experiment(__file__, __doc__)
STEPS, FACTORS = (4, [1]) if experiment.quick else (600, [1 / 4, 1 / 2, 1, 2, 4])
random = np.random.default_rng(1)


def text(width, depth, context):
    problem = text_transformer(width, depth, context)
    batches = zip(*itertools.islice(problem.train(1), 600), strict=True)
    return problem.build_model, tuple(map(np.concatenate, batches)), problem.validation


def noisy_digits(*hidden):
    def drawn(x, y, count):
        rows = random.integers(len(x), size=count)
        return (x[rows] + random.normal(0, 0.3, (count, 64))).astype("float32"), y[rows]

    train, validation = digits.split()
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10)])
    return lambda: keras.models.clone_model(model), drawn(*train, 19_200), drawn(*validation, 2000)


def convolution(width):
    return layers.Conv2D(width, 3, activation="relu")


problems = {"dense": noisy_digits(layers.Dense(192, "gelu"), layers.Dense(64, "gelu"))}
if not experiment.quick:
    problems |= {
        "convolutional": noisy_digits(
            layers.Reshape((8, 8, 1)), convolution(24), convolution(24), layers.Flatten()
        ),
        "one-block transformer": text(64, 1, 32),
        "three-block transformer": text(32, 3, 24),
    }
optimizers = [keras_optim.AdamW, keras_optim.Momentum]
figure, [axes] = panels("Validation loss ÷ the best")
excess = {}
for (name, (build, train, validation)), make in itertools.product(problems.items(), optimizers):
    keras.utils.set_random_seed(1)
    model = build()
    model.compile(make(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_variables)
    start = [(each, each.numpy()) for each in (*model.variables, *model.optimizer.variables)]
    rate = keras_optim.find_learning_rate(model, *train, steps=30 if experiment.quick else 150)
    losses = []
    for factor in FACTORS:
        for variable, value in start:
            variable.assign(value)
        model.optimizer.learning_rate = factor * rate.suggestion
        model.fit(*train, steps_per_epoch=STEPS, shuffle=False, verbose=0)
        losses.append(model.evaluate(*validation, batch_size=256, verbose=0))
    experiment.log(label := f"{name}, {make.__name__}", val_loss=losses)
    ratios = np.array(losses) / np.nanmin(losses)
    axes.plot(FACTORS, ratios, "o-", label=label)
    excess[label.replace(",", "")] = ratios[FACTORS.index(1)] - 1
axes.set(xscale="log", xlabel="rate ÷ the suggestion", ylim=(0.99, 1.3))
axes.set_xticks(FACTORS, [f"{factor:g}" for factor in FACTORS])
axes.minorticks_off()
figure.legend(fontsize=7, loc="outside lower center", ncols=2)
experiment.finish(figure, **excess)
