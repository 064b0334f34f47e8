"""A pretrained MiniLM through keras-hub, which needs an environment of its own: `make test-hub`."""

import runpy
import sys
from pathlib import Path

import keras
import keras_hub
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_optim
from keras_optim.tracking import MLflowLogger, Store
from tests.helpers import ROOT, blocks

PRESET = "hf://sentence-transformers/all-MiniLM-L6-v2"
TEXTS = np.array(
    ["a fine, warm film", "dull and far too long", "a joy to watch", "a sorry mess"] * 2, object
)
LABELS = np.array([1, 0] * 4)


def classifier(has_lora):
    keras.utils.set_random_seed(0)
    task = keras_hub.models.TextClassifier.from_preset(PRESET, num_classes=2, compile=False)
    task.preprocessor.sequence_length = 12
    if has_lora:
        task.backbone.enable_lora(4)
    optimizer = keras_optim.AdamW(1e-3 if has_lora else 5e-5, global_clipnorm=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    optimizer.add_group(var_names="logits", rate_multiplier=10.0)
    task.compile(
        optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=None
    )
    return task


def fit(task, epochs=1, **arguments):
    return task.fit(
        list(TEXTS), LABELS, batch_size=8, epochs=epochs, verbose=0, **arguments
    ).history["loss"]


@pytest.mark.filterwarnings("error:.*afresh")
@pytest.mark.parametrize("has_lora", [False, True], ids=["whole", "lora"])
def test_fine_tune_save_load_and_go_on(has_lora):
    task, logger = classifier(has_lora), MLflowLogger()
    first = fit(task, 4, callbacks=[logger])
    logged = Store().client.get_metric_history(logger.run_id, "loss")
    assert [point.value for point in logged] == pytest.approx(first, rel=1e-5)
    task.save("task.keras")
    # Keras compiles no task again on loading, whatever its optimizer.
    predictions = [
        each.predict(list(TEXTS), verbose=0)
        for each in (keras.saving.load_model("task.keras"), task)
    ]
    assert_allclose(*predictions, atol=1e-4)
    (loaded := classifier(has_lora)).load_weights("task.keras")
    assert fit(loaded)[0] < first[0]
    assert int(loaded.optimizer.iterations) == 5
    fit(loaded)
    # Keras merges the adapters into the kernels on saving, and loads both factors as zeros.
    factors = [each for each in loaded.trainable_weights if each.name == "lora_kernel_b"]
    assert bool(factors) == has_lora
    assert all(each.numpy().any() for each in factors)


def test_the_fine_tuning_experiment_at_its_quick_size(monkeypatch):
    rows = [
        f"{text} {n},{label}" for n in range(3) for text, label in zip(TEXTS, LABELS, strict=True)
    ]
    Path("reviews.csv").write_text("\n".join(["text,label", *rows]))
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setattr(sys, "argv", ["", "--quick", "--texts", "reviews.csv", "--length", "12"])
    findings = runpy.run_path(str(ROOT / "experiments/fine_tuning.py"))["experiment"].findings
    both, none = (findings[f"{mode}/largest step at the lowest rate"] for mode in ("both", "none"))
    # The run is one update, which is up to 0.1 / √0.001 times as long, less where ε counts.
    assert 1.5 < none / both < 3.17


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md"])
def test_the_manuals_recipes_run(page):
    [block] = [each for each in blocks(ROOT / page, "python") if "keras_hub" in each]
    namespace = {"keras": keras, "keras_optim": keras_optim, "texts": list(TEXTS), "labels": LABELS}
    exec(block, namespace)
    assert int(namespace["optimizer"].iterations) == 3
    assert namespace["optimizer"].get_config()["groups"]
