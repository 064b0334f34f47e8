"""The optimizer step alone, beside its peers."""

import functools
import importlib
import math

import keras
import numpy as np

import keras_optim
from benchmarks.cases import CASES, EMBEDDING, SHAPES, TOUCHED_ROWS
from benchmarks.timing import milliseconds, race, ratio, seconds, table

BACKEND = keras.config.backend()
driver = importlib.import_module(f"benchmarks.on_{BACKEND}")


@functools.cache
def _values(shape):
    # Away from zero, so that no average decays into slow denormal numbers.
    return np.random.default_rng(0).uniform(0.5, 1, shape).astype("float32")


def tensors(shapes):
    return [keras.ops.copy(keras.ops.convert_to_tensor(_values(shape))) for shape in shapes]


def step_of(library, spec, shapes, gradients=None, xla=False, **extra):
    name, options = spec
    optimizer = getattr(library, name)(1e-3, **options, **extra)
    weights = [keras.Variable(tensor) for tensor in tensors(shapes)]
    return driver.keras_step(optimizer, weights, gradients or tensors(shapes), xla)


def makers(case, shapes):
    """For ours and each peer, a function that sets up its step."""
    made = {"ours": lambda: step_of(keras_optim, case.ours, shapes)}
    if case.keras:
        made["Keras"] = lambda: step_of(keras.optimizers, case.keras, shapes)
    return made | driver.native_steps(case, lambda: tensors(shapes))


def dense(names):
    for size, shapes in SHAPES.items():
        rows = []
        for name in names:
            case = CASES[name]
            steps = {label: make() for label, make in makers(case, shapes).items()}
            peers = [label for label in steps if label != "ours"]
            for label, options in case.variants.items():
                steps[label] = step_of(keras_optim, case.ours, shapes, **options)
            times = race(steps, *((21, 1) if size == "large" else (80, 4)))
            fastest = min(peers, key=times.get, default=None)
            for label in ("ours", *case.variants):
                rows.append(
                    [
                        name if label == "ours" else f"{name}, {label}",
                        milliseconds(times[label]),
                        ratio(times[label], times["Keras"]) if case.keras else "",
                        ratio(times[label], times[fastest]) if fastest else "",
                        fastest or "",
                    ]
                )
        count = sum(map(math.prod, shapes))
        header = ["optimizer", "ours", "÷ Keras", "÷ fastest peer", "fastest peer"]
        table(f"A step on {count:,} weights in {len(shapes)} tensors", header, rows)


def adam_limits(_names):
    adam, shapes = CASES["Adam"].ours, SHAPES["large"]
    count = sum(map(math.prod, shapes))
    tenth = [(shape[0] // 10, *shape[1:]) for shape in shapes]
    steps = {"copy": driver.copier(tensors([(count,)])[0])}
    extras = {"weight_decay": 0.01, "global_clipnorm": 1.0}
    for size, each in SHAPES.items():
        steps[size] = step_of(keras_optim, adam, each)
        steps[f"{size} extras"] = step_of(keras_optim, adam, each, **extras)
    steps["tenth large"] = step_of(keras_optim, adam, tenth)
    steps["tenth small"] = step_of(keras_optim, adam, SHAPES["small"][:30])
    # For each weight, Adam's step takes four tensors.
    steps["idle"] = driver.idler(tensors(SHAPES["small"] * 3), tensors(SHAPES["small"]))
    times = race(steps, rounds=21, burst=3)
    # Adam reads four tensors and writes three; the copy reads two and writes one.
    floor = times["copy"] * 7 / 3
    bandwidth = 12 * count / times["copy"] / 1e9
    rows = [
        [f"large ÷ the floor at {bandwidth:.0f} GB/s", ratio(times["large"], floor)],
        *(
            [
                f"{size}, with decay and clipping ÷ without",
                ratio(times[f"{size} extras"], times[size]),
            ]
            for size in SHAPES
        ),
        ["small, only passing the tensors ÷ the step", ratio(times["idle"], times["small"])],
        ["ten times the weights", ratio(times["large"], times["tenth large"])],
        ["ten times the tensors", ratio(times["small"], times["tenth small"])],
    ]
    table("Adam against its limits", ["measure", "ratio"], rows)


def first_call(_names):
    case, rows = CASES["Adam"], []
    for xla in {"tensorflow": (False, True), "jax": (True,), "torch": ()}[BACKEND]:
        step_of(keras.optimizers, case.keras, [(2,)], xla=xla)()  # Starts the compiler.
        ours, theirs = (
            seconds(step_of(library, case.ours, SHAPES["small"], xla=xla))
            for library in (keras_optim, keras.optimizers)
        )
        rows.append(["XLA" if xla else "no XLA", f"{ours:.1f} s", ratio(ours, theirs)])
    if rows:
        table("Adam's first call on 300 tensors", ["mode", "ours", "÷ Keras"], rows)


def sparse(_names):
    indices = np.random.default_rng(0).choice(EMBEDDING[0], TOUCHED_ROWS).astype("int32")
    [values] = tensors([(TOUCHED_ROWS, EMBEDDING[1])])
    gradient = driver.sparse_rows(keras.ops.convert_to_tensor(indices), values, EMBEDDING)
    rows, lazy = [], {"lazy": True}
    for spec in [("SGD", {}), ("Adagrad", {}), ("RMSprop", lazy), ("Adam", lazy)]:
        times = race(
            {
                "sparse": step_of(keras_optim, spec, [EMBEDDING], [gradient]),
                "dense": step_of(keras_optim, spec, [EMBEDDING]),
            },
            rounds=9,
            burst=5,
        )
        name = spec[0] + (", lazy" if spec[1] else "")
        rows.append([name, milliseconds(times["sparse"]), ratio(times["dense"], times["sparse"])])
    table("1,000 rows of a 1,000,000 × 64 embedding", ["optimizer", "ours", "dense ÷ sparse"], rows)
