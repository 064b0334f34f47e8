"""How many planted faults does `diagnose` find, and how often does it alarm a healthy run?

The thresholds were chosen on the seeds below 10.
"""

import collections
import itertools
import warnings

import keras
import numpy as np
from common import Experiment, panels
from keras import layers

import keras_optim
from keras_optim import problems, tracking
from keras_optim.problems import digits

experiment = Experiment(
    __file__,
    __doc__,
    seeds={"type": int, "nargs": 2, "default": [100, 108], "metavar": ("FIRST", "STOP")},
)
FAULTS = ("non-finite", "spike", "vanishing", "diverging", "stalled")
#: Each with a rate that suits all the models.
OPTIMIZERS = [(keras_optim.AdamW, 2e-3), (keras_optim.Momentum, 2e-2), (keras_optim.Muon, 4e-3)]


def starved(x, random):
    """A deep stack of sigmoids, which lets hardly any gradient through."""
    for _ in range(random.integers(12, 17)):
        x = layers.Dense(32, "sigmoid")(x)
    return x


def dense(random, is_starved):
    x = inputs = keras.Input((64,))
    for _ in range(random.integers(1, 5)):
        x = layers.Dense(int(random.choice([32, 128])), str(random.choice(["relu", "tanh"])))(x)
        x = layers.Dropout(random.choice([0, 0.2]))(x)
    return keras.Model(inputs, layers.Dense(10)(starved(x, random) if is_starved else x))


def convolutional(random, is_starved):
    x = layers.Reshape((8, 8, 1))(inputs := keras.Input((64,)))
    is_normalised = random.random() < 0.5
    for _ in range(random.integers(2, 4)):
        x = layers.Conv2D(16, 3, padding="same")(x)
        x = layers.ReLU()(layers.BatchNormalization()(x) if is_normalised else x)
    x = layers.Flatten()(layers.MaxPooling2D()(x))
    return keras.Model(inputs, layers.Dense(10)(starved(x, random) if is_starved else x))


def transformer(random, is_starved):
    model = problems.text_transformer(32, int(random.integers(1, 4)), 16).build_model()
    if not is_starved:
        return model
    return keras.Model(model.input, layers.Dense(96)(starved(model.layers[-2].output, random)))


def batches_for(build, random, steps):
    size = int(random.choice([8, 16, 64]))
    if build is transformer:
        stream = problems.text_transformer(context=16, batch_size=size).train(random.integers(999))
        return [list(each) for each in itertools.islice(stream, steps)]
    (images, labels), _ = digits.split()
    return [[images[rows], labels[rows]] for rows in random.integers(1500, size=(steps, size))]


def logged_run(build, fault, seed):
    random = np.random.default_rng([seed, *f"{build.__name__} {fault}".encode()])
    keras.utils.set_random_seed(int(random.integers(10**6)))
    steps = 40 if experiment.quick else int(random.choice([150, 300, 600]))
    batches, when = batches_for(build, random, steps), int(random.integers(steps // 5, steps - 20))
    weights = np.ones(steps, "float32")
    make, rate = OPTIMIZERS[seed % len(OPTIMIZERS)]
    rate *= 10 ** random.uniform(-0.7, 0.4)
    if fault in ("non-finite", "spike"):
        factor = np.nan if fault == "non-finite" else 10 ** random.uniform(2.3, 4)
        if build is dense and fault == "non-finite":
            batches[when][0][0, 0] = factor
        else:  # Normalisation and tanh would hide a scaled input.
            weights[when] = factor
    elif fault == "stalled":
        rate *= 10 ** random.uniform(-7, -5)
    elif fault == "diverging":
        too_high = rate * 10 ** random.uniform(3, 4)
        rate = keras.optimizers.schedules.PiecewiseConstantDecay([when], [rate, too_high])
        rate = too_high if random.random() < 0.5 else rate
    elif random.random() < 0.5:
        rate = keras_optim.schedules.warmup_stable_decay(rate, steps, steps // 10, steps // 3)
    model = build(random, fault == "vanishing")
    model.compile(make(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = ((x, y, np.full(y.shape, w)) for (x, y), w in zip(batches, weights, strict=True))
    name = f"{build.__name__}, {fault}, {make.__name__}, seed {seed}"
    logger = tracking.MLflowLogger(experiment=experiment.name, run_name=name)
    with warnings.catch_warnings(action="ignore"):
        model.fit(data, steps_per_epoch=steps - 5, shuffle=False, verbose=0, callbacks=[logger])
    return logger.run_id


builds = [dense] if experiment.quick else [dense, convolutional, transformer]
seeds = [0] if experiment.quick else range(*experiment.flags.seeds)
healthy = [f"healthy {number}" for number in range(1 if experiment.quick else 3)]
hits, runs = collections.Counter(), collections.Counter()
for build, fault, seed in itertools.product(builds, [*FAULTS, *healthy], seeds):
    kinds = {each.kind for each in tracking.diagnose(logged_run(build, fault, seed)).findings}
    label = "false alarms" if fault in healthy else fault
    runs[label] += 1
    hits[label] += bool(kinds) if fault in healthy else fault in kinds

figure, [axes] = panels("Share of runs with that finding")
bars = axes.barh(list(runs), [hits[label] / runs[label] for label in runs])
axes.bar_label(bars, [f"{hits[label]} of {runs[label]}" for label in runs], padding=3)
axes.set(xlim=(0, 1.3), xticks=[0, 0.5, 1])
axes.invert_yaxis()
found = sum(hits[fault] for fault in FAULTS) / sum(runs[fault] for fault in FAULTS)
experiment.finish(figure, found=found, **{label: hits[label] / runs[label] for label in runs})
