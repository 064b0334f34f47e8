"""Reports and links, from a store whose runs have known values."""

import html
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

from keras_optim import cli, studies
from keras_optim.studies.plan.design import RATE, ArmDesign, Candidate, Design, Setting
from keras_optim.studies.records.runs import Records, RunReport
from keras_optim.studies.report import colours
from keras_optim.tracking import Series, Store, TrackingError
from tests.helpers import run_python
from tests.tracked.conftest import free_port

pytestmark = pytest.mark.once

HOSTILE = '=<script>alert("$x_$")</script>'
#: Each arm's loss above the first's, and how much that differs between seeds. The last diverges.
OFFSETS = {
    "base": (0, 0),
    HOSTILE: (-0.5, 0.01),
    "same": (0, 0.001),
    "unsure": (0.05, 0.05),
    "hasty": (0.5, 0.01),
    "wild": (np.nan, 0),
}
RATES = [1e-3, 1e-2, 1e-1]


@pytest.fixture(scope="module")
def known(shared_store):
    tried = {Candidate(0, rate): 3 for rate in RATES}
    arms = {
        arm: ArmDesign([Setting(arm, code=f"optimizer = Arm({RATE})")], tried=tried)
        for arm in OFFSETS
    }
    design = Design("compare", "<b>T</b>", "p", "jax", 3, 30, arms, RATES, 3, 0, "a && b")
    design.study, design.setup, design.is_complete = "feedface0001", "known", True
    study = Records(shared_store, shared_store.experiment_id("known"), design)
    study.save_design()
    for arm, (offset, jitter) in OFFSETS.items():
        for trial in design.trials(arm):
            final = 2 + offset + 0.1 * trial.seed + jitter * (trial.seed - 1)
            final += 0.01 * (trial.learning_rate != 1e-2)
            series = Series()
            series.add("initial_val_loss", 10, 0)
            for step, excess in [(10, -2 if arm == "hasty" else 4), (20, 0.4), (30, 0)]:
                names = ("epoch_loss", "val_loss", "update_norm")
                series.add_all(dict.fromkeys(names, final + excess), step)
            series.add("seconds_per_step", 0.5, 30)
            state = "diverged" if arm == "wild" else "finished"
            study.write(RunReport(trial, series.drain(), state, params={"beta": "0.9"}, seconds=15))
    studies.Result(study).publish(None)
    return design.study


def test_table_and_verdict_across_pages(store, known, monkeypatch):
    monkeypatch.setattr("keras_optim.tracking.store.client.PAGE", 5)
    result = studies.load(known)
    table = result.table
    assert list(table["val_loss"][:5]) == pytest.approx([2.1, 1.6, 2.1, 2.15, 2.6])
    assert list(table["diverged"]) == [0, 0, 0, 0, 0, 9]
    assert result.advice == (
        f"Use '{HOSTILE}' at a rate of 1e-2. Its val_loss was 0.5 lower than that of 'base'."
    )
    assert result.verdict == (
        f"By val_loss over 3 seeds, with each at its best rate, '{HOSTILE}' is better than 'base'; "
        "'hasty' is worse than 'base'; 'same' is equal to 'base' to within 0.021; 'unsure' is "
        "inconclusive against 'base' (about 11 seeds would settle it); 'wild' diverged at every "
        "rate. 'wild' fails at 1e-3, where 'base' trains."
    )
    assert studies.load(known, margin=1e-3).table.loc["same", "outcome"] == "inconclusive"
    assert {
        run.info.end_time - run.info.start_time
        for run in map(store.client.get_run, result.runs["run_id"])
    } == {15_000}
    assert "<script" not in result._repr_html_()


def test_a_worse_arm_does_not_look_faster(store, known):
    result = studies.load(known)
    assert result.target_loss == pytest.approx(1.6)
    assert list(result.table["steps_to_target"][:5]) == [np.inf, 30, np.inf, np.inf, np.inf]
    by_base = studies.load(known, target="base").table
    assert list(by_base["steps_to_target"][:5]) == [30, 20, 30, np.inf, np.inf]
    assert list(by_base["seconds_to_target"][:2]) == [15, 10]
    assert studies.load(known, target_loss=7.0).table["steps_to_target"].max() == 10


def test_the_report_keeps_text_as_text_and_credentials_out(store, known, server_port, capsys):
    address = f"http://user:hunter2@127.0.0.1:{server_port}"
    assert cli.main(["report", "--study", known, "--tracking-uri", address]) == 0
    files = {path.suffix: path for path in Path("results").iterdir()}
    page = files[".html"].read_text()
    assert not re.search(r"<script|<b>T|<link|src=\"(?!data:)", page)
    assert "a &amp;&amp; b" in page
    assert pd.read_csv(files[".csv"])["arm"][1] == "'" + HOSTILE
    content = json.loads(files[".json"].read_text())
    assert (content["arms"][1]["arm"], len(content["runs"])) == (HOSTILE, 54)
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
            verdict, curves, steps, table = (
                line.strip() for line, _ in zip(lines, range(99), strict=False) if "http" in line
            )
            with playwright.sync_playwright() as driver:
                browser = driver.chromium.launch(executable_path=chromium)

                def opened(link, width=1600):
                    page = browser.new_page(viewport={"width": width, "height": 1000})
                    page.route(
                        re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort()
                    )
                    page.set_default_timeout(90_000)
                    page.goto(link)
                    return page

                def first_chart(link):
                    page = opened(link)
                    page.wait_for_function("document.querySelectorAll('.js-line').length >= 5")
                    lines = page.evaluate("document.querySelector('.js-plotly-plot').data")
                    return [each for each in lines if len(each["marker"]["color"]) == 7]  # Opaque.

                page = opened(verdict)
                page.get_by_text("Show more").click()
                page.get_by_text(f"'{HOSTILE}' is better than 'base'").wait_for()
                page.wait_for_function("document.querySelector('[src*=preview]')?.naturalWidth")

                drawn = {each["marker"]["color"]: each["y"] for each in first_chart(curves)}
                assert drawn.keys() == set(colours.PALETTE[:6])
                assert drawn[colours.PALETTE[0]] == pytest.approx([6, 2.4, 2])
                assert [6.01, 2.41, 2.01] in [
                    pytest.approx(each["y"]) for each in first_chart(steps)
                ]

                page = opened(table)
                page.get_by_text("54 matching runs").wait_for()
                assert "alert" in page.locator("[row-index='0']").first.inner_text()

                assert cli.main(["report", "--study", known, "--output", "report.html"]) == 0
                page = opened(Path("report.html").resolve().as_uri(), width=360)
                assert page.evaluate("document.documentElement.scrollWidth") == 360
                assert page.get_by_text("All runs").get_attribute("href") == table
        finally:
            ui.send_signal(signal.SIGTERM)
    assert ui.returncode == 0


def test_reading_a_study_needs_no_keras(store, known):
    code = f"""
    import sys
    from keras_optim import cli
    cli.main(["report", "--study", "{known}", "--output", "table.csv"])
    print("keras" in sys.modules)
    """
    assert run_python(code).endswith("Wrote table.csv\nFalse\n")


@pytest.mark.parametrize(
    ("state", "verdict"),
    [
        ("diverged", "diverged at every rate"),
        ("failed", "runs failed"),
        ("running", "No verdict yet"),
    ],
)
def test_a_study_in_which_nothing_finished_is_still_reported(store, capsys, state, verdict):
    arms = {arm: ArmDesign([Setting(arm)], tried={Candidate(0, 0.1): 2}) for arm in "ab"}
    design = Design(
        "ablate", "T", "p", "jax", 3, 30, arms, [0.1], 2, 0, "", study="0000", setup="0"
    )
    design.is_complete = state != "running"
    study = Records(store, store.experiment_id(), design)
    study.save_design()
    for trial in (*design.trials("a"), *design.trials("b")):
        study.write(RunReport(trial, state=state, error="Oops" if state == "failed" else None))
    assert cli.main(["report", "--study", "0000"]) == 0
    assert verdict in capsys.readouterr().out
    with pytest.raises(studies.StudyError, match="no rate at which"):
        studies.load("0000").best_optimizer()


FIXTURES = Path(__file__).parent / "stores"


def released_study(name):
    shutil.unpack_archive(FIXTURES / f"{name}.tar.xz", filter="data")
    try:
        Store("mlflow.db", create=False)
    except TrackingError as error:
        if tuple(map(int, mlflow.__version__.split(".")[:2])) < (3, 19):
            pytest.skip("The store was made by a later MLflow")
        if "mlflow db upgrade" in str(error):
            subprocess.run(
                [sys.executable, "-m", "mlflow", "db", "upgrade", "sqlite:///mlflow.db"], check=True
            )
    return studies.load(tracking_uri="mlflow.db")


def test_a_study_of_format_2_still_opens():
    """The fixture holds a tuned comparison, beside the runs that it listed then."""
    result, expected = released_study("format-2"), pd.read_csv(FIXTURES / "format-2.csv")
    found = result.runs[expected.columns].replace("", np.nan)
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    best = result.table.loc["adam"]
    assert best["best_setting"] == f"beta_2={result.best_optimizer('adam').beta_2}"
    assert result.advice in html.unescape(result.save("report.html").read_text())


def test_a_study_of_format_1_still_opens():
    """The fixture holds a small ablation, beside the table that it gave then."""
    expected = pd.read_csv(FIXTURES / "format-1.csv", index_col="arm")
    expected["outcome"] = expected["outcome"].replace("no detectable difference", "inconclusive")
    result = released_study("format-1")
    # That release scored each seed at a rate that another seed chose, which is redone here.
    for arm, losses in result.losses.items():
        held_out = losses[np.roll(losses.argmin(axis=0), -1), range(losses.shape[1])]
        assert held_out.mean() == pytest.approx(expected.loc[arm, "val_loss"])
        assert result.table.loc[arm, "val_loss"] == pytest.approx(losses.mean(axis=1).min())
    kept = expected.drop(columns=["steps_to_target", *expected.filter(regex="val_loss|differ")])
    pd.testing.assert_frame_equal(result.table[kept.columns], kept, check_dtype=False)
    assert list(result.curves("first").index) == [4, 8, 12]
    assert "corrects neither" in result.save("report.html").read_text()
