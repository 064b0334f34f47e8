"""Reports and links, from a store whose runs have known values."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from keras_optim import cli, studies
from keras_optim.studies import records
from keras_optim.studies.design import Design
from keras_optim.tracking import Series, Store
from tests.tracked.conftest import free_port

pytestmark = pytest.mark.once

HOSTILE = '=<script>alert("$x_$")</script>'
#: Each arm's loss above the first's. The last diverges.
OFFSETS = {"base": 0.0, HOSTILE: -0.5, "same": 0.0, "wild": np.nan}
RATES = [1e-3, 1e-2, 1e-1]


@pytest.fixture(scope="module")
def known(shared_store):
    arms = dict.fromkeys(OFFSETS, "")
    design = Design(
        "feedface0001", "compare", "<b>T</b>", "p", "jax", 3, 30, arms, RATES, 3, 0, "a && b"
    )
    study = records.Records(shared_store, shared_store.experiment_id("known"), design)
    study.announce()
    for trial in design.trials(dict.fromkeys(arms, RATES)):
        jitter = 0.01 * (trial.seed - 1) * list(OFFSETS).index(trial.arm)
        final = 2 + OFFSETS[trial.arm] + 0.1 * trial.seed + jitter + (trial.learning_rate != 1e-2)
        series = Series()
        series.add("initial_val_loss", 10, 0)
        for step, excess in [(10, 4), (20, 0.4), (30, 0)]:
            series.add_all(dict.fromkeys(("loss", "val_loss", "update_norm"), final + excess), step)
        study.write(records.Outcome(trial, series, diverged=trial.arm == "wild"))
    return design.study


def test_table_and_verdict_across_pages(store, known, monkeypatch):
    monkeypatch.setattr(records, "_PAGE", 5)
    result = studies.load(known)
    table = result.table
    assert list(table["outcome"]) == ["reference", "better", "no detectable difference", "diverged"]
    assert list(table["val_loss"][:3]) == pytest.approx([2.1, 1.6, 2.1])
    assert result.target_loss == pytest.approx(2.1)
    assert list(table["steps_to_target"][:3]) == [30, 20, 30]
    assert list(table["diverged"]) == [0, 0, 0, 9]
    assert result.verdict == (
        f"With each at its own best learning rate, '{HOSTILE}' reaches a lower loss than 'base'; "
        "'wild' diverged at every rate; there is no detectable difference from 'base' for 'same' "
        "(3 seeds, 95% confidence)."
    )
    assert studies.load(known, target_loss=0.0).table["steps_to_target"].iloc[0] == np.inf
    assert "<script" not in result._repr_html_()


def test_the_report_keeps_text_as_text_and_credentials_out(store, known, server_port, capsys):
    address = f"http://user:hunter2@127.0.0.1:{server_port}"
    assert cli.main(["report", "--study", known, "--tracking-uri", address]) == 0
    files = {path.suffix: path for path in Path("results").iterdir()}
    page = files[".html"].read_text()
    assert not re.search(r"<script|<b>T|<link|src=\"(?!data:)", page)
    assert "a &amp;&amp; b" in page
    assert pd.read_csv(files[".csv"])["arm"][1] == "'" + HOSTILE
    content = json.loads(files[".json"].read_text())
    assert (content["arms"][1]["arm"], len(content["runs"])) == (HOSTILE, 36)
    printed = "".join(capsys.readouterr())
    assert HOSTILE in printed
    assert "hunter2" not in printed + "".join(path.read_text() for path in files.values())


def test_the_links_that_ui_prints_show_the_curves(store, known):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    command = [
        sys.executable,
        "-m",
        "keras_optim",
        "ui",
        "--study",
        known,
        "--port",
        str(free_port()),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui:
        try:
            lines = iter(ui.stdout.readline, "Press Ctrl-C to stop.\n")
            curves, _, table = (
                line.strip() for line, _ in zip(lines, range(99), strict=False) if "http" in line
            )
            with playwright.sync_playwright() as driver:
                page = driver.chromium.launch(executable_path=chromium).new_page()
                page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
                page.set_default_timeout(90_000)
                page.goto(curves)
                page.wait_for_function("document.querySelectorAll('.js-line').length >= 3")
                drawn = page.evaluate(
                    "document.querySelector('.js-plotly-plot').data.map(t => t.y)"
                )
                assert [6, 2.4, 2] in [pytest.approx(list(each)) for each in drawn]
                page.goto(table)
                page.get_by_text("36 matching runs").wait_for()
        finally:
            ui.send_signal(signal.SIGTERM)
    assert ui.returncode == 0


def test_a_released_store_still_opens():
    """It holds one small ablation of format 1, beside the table that it gave then."""
    fixtures = Path(__file__).parent / "stores"
    shutil.unpack_archive(fixtures / "format-1.tar.xz", filter="data")
    result = studies.Result(records.Records.find(Store("mlflow.db", create=False), None, None))
    expected = pd.read_csv(fixtures / "format-1.csv", index_col="arm")
    pd.testing.assert_frame_equal(result.table[expected.columns], expected, check_dtype=False)
