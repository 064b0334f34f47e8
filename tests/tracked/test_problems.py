"""The built-in problems."""

import numpy as np
import pytest

import keras_optim
from keras_optim import problems, studies
from tests.helpers import array


@pytest.fixture(scope="module")
def text():
    return problems.text_transformer(width=16, depth=1, context=8, batch_size=64)


def test_the_transformer_sees_no_later_character(text):
    model, (x, y) = text.new_model(0), next(text.train(0))
    assert (x[:, 1:] == y[:, :-1]).all()
    changed = x.copy()
    changed[:, 5] = (x[:, 5] + 1) % 96
    moved = np.abs(array(model(x)) - array(model(changed))).max(axis=(0, 2))
    assert (moved[:5] == 0).all()
    assert (moved[5:] > 0).all()


@pytest.mark.once
def test_the_transformer_learns_more_than_how_often_each_character_occurs(store, text):
    options = {"learning_rates": 1e-2, "seeds": 1, "epochs": 5, "output": None}
    result = studies.compare(["adam", "muon"], text, **options)
    shares = np.unique(text.validation[1], return_counts=True)[1] / text.validation[1].size
    assert (result.table["val_loss"] < -np.sum(shares * np.log(shares))).all()


@pytest.mark.once
def test_the_transformer_is_known_by_name():
    plan = studies.compare(["adamw", "soap"], "text-transformer", dry_run=True)
    assert plan.design.steps == 600
    with pytest.raises(ValueError, match="multiple of 16"):
        problems.text_transformer(width=50)


@pytest.mark.once
def test_the_large_size_sees_no_token_twice_however_its_text_was_saved(tmp_path):
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdefé"), 4)) for _ in range(300)]
    text = "\n".join(" ".join(random.choice(words, 9)) for _ in range(400))

    def problem(content, steps=10):
        (tmp_path / "book.txt").write_bytes(content)
        return problems.text_transformer(64, 1, 4, 8, size="large", steps=steps, folder=tmp_path)

    clean = list(problem(text.encode()).train(0))
    rows = np.concatenate([x for x, _ in clean])
    assert len(np.unique(rows, axis=0)) == len(rows) == 80
    (tmp_path / "cover.png").write_bytes(random.bytes(5000))
    (tmp_path / ".hidden").write_text("not a part of the text " * 99)
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        saved = problem(text.replace("\n", "\r\n").encode(encoding))
        np.testing.assert_array_equal(list(saved.train(0)), clean, encoding)
    with pytest.raises(ValueError, match="tokens, but 33,029 are needed"):
        problem(text.encode(), steps=1000)


@pytest.mark.backend("jax")
@pytest.mark.parametrize("name", ["digits_classifier", "digits_vae"])
def test_the_rate_finder_suggests_rates_that_work(store, name):
    problem = getattr(problems, name)()
    arms = {"adam": keras_optim.Adam(), "momentum": keras_optim.Momentum()}
    rates = [float(f"{digit}e{power}") for power in (-4, -3, -2, -1) for digit in (1, 2, 5)]
    table = studies.compare(arms, problem, learning_rates=rates, seeds=1, output=None).table
    for arm, optimizer in arms.items():
        model = problem.new_model(0)
        model.compile(optimizer, problem.loss)
        sweep = keras_optim.find_learning_rate(model, *problem.train, batch_size=problem.batch_size)
        row = table.loc[arm]
        assert row.lowest_working_rate <= sweep.suggestion <= row.highest_working_rate
