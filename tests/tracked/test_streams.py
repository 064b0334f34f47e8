"""Data that is streamed: a run equals `fit` on the same pipeline."""

import itertools
import pickle

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim import studies
from keras_optim.studies.plan import fingerprint
from keras_optim.studies.run import pool
from tests.helpers import regression
from tests.tracked.support import QUIET, linear_problem

X, Y = regression(48)
ONE_RUN = {**QUIET, "learning_rates": 0.05, "seeds": 1}


def ragged_batches():
    """Sequences whose length, and whose number, differ from batch to batch."""
    cuts = [(0, 8, 2), (8, 16, 4), (16, 21, 3)]
    return [(X[start:end, :length, None], Y[start:end]) for start, end, length in cuts]


def pooling_model():
    layers = [keras.layers.Dense(3), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((None, 1)), *layers])


class Listed(keras.utils.PyDataset):
    def __init__(self, batches, **options):
        super().__init__(**options)
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def tf_data(batches):
    tf = pytest.importorskip("tensorflow")
    spec = (tf.TensorSpec((None, None, 1)), tf.TensorSpec((None, 1)))
    return tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec)


def data_loader(batches):
    return pytest.importorskip("torch").utils.data.DataLoader(batches, batch_size=None)


STREAMS = {
    "tf.data": tf_data,
    "DataLoader": data_loader,
    "generator": lambda batches: lambda seed: (batch for batch in batches),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_ragged_batches_train_as_in_fit(store, kind):
    batches = ragged_batches()
    streams = {"train": STREAMS[kind](batches), "validation": Listed(batches, workers=2)}
    problem = linear_problem(build_model=pooling_model, **streams, batch_size="auto", metrics="mae")
    result = studies.compare({"a": "adam", "b": "adam"}, problem, **ONE_RUN)
    model = problem.new_model(0)
    model.compile(keras_optim.Adam(0.05), "mse", metrics=["mae"])
    plain = Listed(batches)
    history = model.fit(plain, validation_data=plain, epochs=3, shuffle=False, verbose=0).history
    for ours, theirs in [("epoch_loss", "loss"), ("val_loss", "val_loss"), ("val_mae", "val_mae")]:
        assert_allclose(result.curves("b", ours)[0], history[theirs], rtol=1e-4)
    assert list(result.curves("b", "update_norm").index) == list(range(1, 10))


class Noisy(Listed):
    def __getitem__(self, index):
        x, y = self.batches[index]
        return x + np.random.normal(size=x.shape), y


def augmented_tf_data(seed):
    tf = pytest.importorskip("tensorflow")
    rows = tf.data.Dataset.from_tensor_slices((X[:8], Y[:8])).batch(8)
    return rows.map(lambda x, y: (x + tf.random.normal(tf.shape(x)), y))


@pytest.mark.parametrize(
    "train",
    [
        lambda seed: Noisy([(X[:8], Y[:8])]),
        augmented_tf_data,
        lambda seed: augmented_tf_data(seed).filter(lambda x, y: True),
    ],
    ids=["PyDataset", "tf.data", "of unknown length"],
)
def test_augmentation_is_fresh_each_epoch_and_shared_by_the_arms(store, train):
    problem = linear_problem(train=train, epochs=4)
    options = {**QUIET, "learning_rates": 1e-12, "seeds": 2}
    result = studies.compare({"a": "sgd", "b": "sgd"}, problem, **options)
    first, second = (result.curves(arm, "loss").to_numpy() for arm in "ab")
    assert (first == second).all()
    assert len(np.unique(first.round(4))) == 8
    assert not result.design.warnings


@pytest.mark.once
def test_an_endless_source_is_read_on_and_only_as_far_as_needed(store, monkeypatch):
    read = []

    def endless(seed):
        for index in itertools.count():
            record(index)
            yield X[:8], np.full((8, 1), index, "float32")

    record = read.append
    monkeypatch.setattr("keras_optim.studies.plan.sources.MOST_COUNTED", 50)
    with pytest.raises(studies.StudyError, match=r"never ends.*`steps_per_epoch`"):
        linear_problem(train=endless)
    read.clear()
    problem = linear_problem(
        train=endless, steps_per_epoch=100, epochs=2, loss=lambda y, out: y + 0 * out
    )
    result = studies.compare({"a": "sgd", "b": "sgd"}, problem, **ONE_RUN)
    assert list(result.curves("a", "loss")[0]) == list(range(200))
    assert len(read) < 2 * 200 + 12


@pytest.mark.backend("tensorflow")
def test_text_goes_into_the_model_as_arrays_or_as_a_stream(store):
    tf = pytest.importorskip("tensorflow")
    texts, labels = ["very good", "bad", "good indeed it is", "so bad"] * 4, np.tile([1.0, 0.0], 8)

    def build():
        words = keras.layers.TextVectorization(vocabulary=["good", "bad"], output_mode="multi_hot")
        return keras.Sequential([keras.Input((), dtype="string"), words, keras.layers.Dense(1)])

    stream = tf.data.Dataset.from_tensor_slices((texts, labels)).batch(8)
    problem = linear_problem(build_model=build, train=(texts, labels), validation=stream, epochs=30)
    assert studies.compare(["sgd", "adam"], problem, **ONE_RUN).table["val_loss"].max() < 0.05


class Task(keras.Sequential):
    """Comes compiled and reads raw text, as a keras-hub task does."""

    def __init__(self):
        super().__init__([keras.Input((1,)), keras.layers.Dense(1)])
        self.compile("adam", "mae", metrics=["mse"])

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return np.array([[len(text)] for text in x], "float32"), y


def test_a_task_keeps_its_own_loss_metrics_and_preprocessing(store):
    pair = (["a", "bb", "ccc", "dddd"], np.arange(1.0, 5))
    problem = linear_problem(build_model=Task, loss=None, train=pair, validation=pair)
    result = studies.compare(["sgd", "adam"], problem, **ONE_RUN)
    slope = problem.new_model(0).get_weights()[0].item()
    assert result.initial("val_loss") == pytest.approx(2.5 * abs(slope - 1), 1e-5)
    assert result.initial("val_mse") == pytest.approx(7.5 * (slope - 1) ** 2, 1e-5)


@pytest.mark.once
def test_a_changed_pipeline_is_other_work_however_it_shuffles(tmp_path):
    tf, torch = pytest.importorskip("tensorflow"), pytest.importorskip("torch")

    def rows(y=Y, factor=2):
        shuffled = tf.data.Dataset.from_tensor_slices((X, y)).shuffle(48)
        return shuffled.map(lambda x, y: (factor * x, y)).batch(8)

    def loader(y=Y, shuffle=True):
        pairs = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y))
        return torch.utils.data.DataLoader(pairs, 8, shuffle)

    def lines():
        numbers = tf.data.TextLineDataset(str(path)).map(tf.strings.to_number).batch(8)
        return numbers.map(lambda n: (tf.tile(n[:, None], [1, 4]), n))

    def described(make):
        return fingerprint.of_problem(linear_problem(train=make(), batch_size="auto"))

    (path := tmp_path / "numbers").write_text("1\n2\n")
    variants = [rows, lambda: rows(y=-Y), lambda: rows(factor=3), lines]
    variants += [loader, lambda: loader(y=-Y), lambda: loader(shuffle=False)]
    variants += [lambda: Listed([(X, Y)]), lambda: Listed([(X, -Y)])]
    first, again = (list(map(described, variants)) for _ in range(2))
    assert first == again
    path.write_text("1\n2\n3\n")
    assert len({*first, described(lines)}) == len(variants) + 1


@pytest.mark.once
def test_tf_data_travels_to_workers_unless_it_calls_python():
    tf = pytest.importorskip("tensorflow")

    def packed(train):
        problem = linear_problem(train=train, batch_size="auto")
        return pool.pack(studies.compare(["sgd", "adam"], problem, dry_run=True))

    rows = tf.data.Dataset.from_tensor_slices((X, Y)).map(lambda x, y: (2 * x, y)).batch(48)
    [(x, _)] = pickle.loads(pickle.loads(packed(rows))[-1]).problem.train
    assert_allclose(x, 2 * X)
    calling = rows.map(
        lambda x, y: (tf.ensure_shape(tf.numpy_function(abs, [x], tf.float32), x.shape), y)
    )
    with pytest.raises(studies.StudyError, match="Give a function"):
        packed(calling)


@pytest.mark.once
def test_mistakes_in_a_stream():
    tf = pytest.importorskip("tensorflow")
    rows = tf.data.Dataset.from_tensor_slices((X, Y[:, 0]))
    assert linear_problem(train=rows.batch(4), batch_size=12).steps_per_epoch == 4
    for changes, message in [
        ({"train": rows}, "Is it batched"),
        ({"train": rows.batch(8).take(0)}, "no rows"),
        ({"validation": rows.batch(8).repeat()}, "`validation_steps`"),
        ({"train": Listed([(X, Y)])}, "comes in batches of 48"),
    ]:
        with pytest.raises(studies.StudyError, match=message):
            linear_problem(**changes)
