import gzip
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import keras
import matplotlib
import numpy as np
import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.once

FOLDER = ROOT / "experiments"
SCRIPTS = [
    path for path in sorted(FOLDER.glob("*.py")) if "Experiment(__file__" in path.read_text()
]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_the_quick_size_logs_and_draws(store, script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script.name, "--quick"])
    with matplotlib.rc_context():
        experiment = runpy.run_path(str(script))["experiment"]
    assert Path(f"results/{script.stem}.png").stat().st_size > 5000
    runs = {run.info.run_name: run.info for run in store.client.search_runs([experiment.id])}
    assert {info.status for info in runs.values()} == {"FINISHED"}
    assert len(runs) > 2
    assert store.client.list_artifacts(runs["findings"].run_id)
    if script.stem == "worked_example":
        table = capsys.readouterr().out.rpartition("|")[0]
        assert table in (ROOT / "docs/findings.md").read_text()


def flags(**values):
    return SimpleNamespace(quick=False, flags=SimpleNamespace(paper=False, **values))


@pytest.mark.parametrize(("name", "shape"), [("mnist", (28, 28)), ("cifar10", (32, 32, 3))])
def test_images_come_from_keras_datasets(monkeypatch, name, shape):
    import paper_data

    pair = (np.full((9, *shape), 255, "uint8"), np.zeros((9, 1), "uint8"))
    monkeypatch.setattr(getattr(keras.datasets, name), "load_data", lambda: (pair, pair))
    _, (x, y), _ = paper_data.images(flags(data=name, folder=None), rows=5)
    assert (x.shape, x.max(), y.shape) == ((5, *shape, 1)[:4], 1, (5,))


def test_images_come_from_a_folder_of_idx_files():
    import paper_data

    for part in ("train", "t10k"):
        Path(f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + b"3" * 2 * 784))
        Path(f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes([0] * 8 + [4, 9])))
    _, (x, y), _ = paper_data.images(flags(folder=Path()), rows=5)
    assert (x.shape, x.mean(), list(y)) == ((2, 28, 28, 1), pytest.approx(0.2), [4, 9])


def test_words_come_from_imdb_or_a_file(monkeypatch):
    import paper_data

    reviews = ([[1, 7, 7]] * 4 + [[1, 9]], np.array([0, 0, 0, 0, 1]))
    monkeypatch.setattr(keras.datasets.imdb, "load_data", lambda num_words: (reviews, None))
    Path("texts.tsv").write_text("bad\tan ugly ugly\r\n" * 4 + "\ngood \tan very\n", "utf-8-sig")
    for path in (None, Path("texts.tsv")):
        _, train, validation = paper_data.bag_of_words(flags(texts=path), rows=5)
        rows = np.vstack([np.column_stack(train), np.column_stack(validation)])
        assert sorted(rows.tolist()) == [[1, 0, 1, 1]] + [[1, 1, 0, 0]] * 4
