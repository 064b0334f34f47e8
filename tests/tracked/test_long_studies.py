"""Killed studies, workers and Ray all end with the results of one undisturbed process."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from keras_optim import studies
from keras_optim.studies import engine
from keras_optim.studies.records import Records
from tests.helpers import ROOT
from tests.tracked.support import QUIET, stored_runs, wait_until

pytestmark = pytest.mark.once

PROBLEM = """
import keras
import numpy as np
from keras_optim.studies import Problem
from sibling import Scaled

def problem():
    x = np.random.normal(size=(48, 4))
    return Problem(
        name="own", loss="mse", train=(x[:32], x[:32, :1]), validation=(x[32:], x[32:, :1]),
        epochs=2,
        build_model=lambda: keras.Sequential([Scaled(), keras.layers.Dense(1)]), batch_size=8,
    )
"""
SIBLING = """
import keras

class Scaled(keras.layers.Layer):
    def call(self, x):
        return 2 * x
"""
SOURCE = "own/problem.py:problem"
COLUMNS = ["arm", "learning_rate", "seed", "state", "val_loss", "update_norm_peak"]


def run(**options):
    return studies.ablate(SOURCE, learning_rates=[0.01, 0.1], seeds=3, **QUIET, **options)


@pytest.fixture(scope="module")
def undisturbed():
    return {}


@pytest.fixture
def assert_as_undisturbed(store, undisturbed):
    Path("own").mkdir()
    Path("own/problem.py").write_text(PROBLEM)
    Path("own/sibling.py").write_text(SIBLING)
    if not undisturbed:
        undisturbed["runs"] = run(experiment="undisturbed").runs[COLUMNS]

    def check(result):
        pd.testing.assert_frame_equal(result.runs[COLUMNS], undisturbed["runs"], check_exact=True)
        assert len(stored_runs(store)) == 24

    return check


def test_resuming_after_kill_9(store, assert_as_undisturbed):
    command = [sys.executable, "-m", "keras_optim", "ablate", "--problem", SOURCE, "--extend", "0"]
    process = subprocess.Popen(
        [*command, "--learning-rates", "0.01,0.1"], env={**os.environ, "PYTHONPATH": str(ROOT)}
    )
    wait_until(lambda: len(stored_runs(store)) >= 4)
    process.kill()
    process.wait()
    finished = [run for run in stored_runs(store) if run.info.status == "FINISHED"]
    # Wherever the kill fell, one write is now cut off just before its end.
    store.client.update_run(finished.pop().info.run_id, "RUNNING")
    assert 0 < len(finished) < 24

    result = run()
    assert_as_undisturbed(result)
    assert {run.info.run_id for run in finished} < set(result.runs["run_id"])


def kill_a_worker_midway(monkeypatch, find_workers):
    """Once some runs are stored. Returns a list that then holds the process ID."""
    killed, write, count = [], Records.write, iter(range(999))

    def write_and_kill(self, outcome):
        write(self, outcome)
        if next(count) == 2:
            killed.append(find_workers()[0])
            os.kill(killed[0], signal.SIGKILL)

    monkeypatch.setattr(engine, "_WRITES_AHEAD", 0)
    monkeypatch.setattr(Records, "write", write_and_kill)
    return killed


def processes(*selection):
    return list(map(int, subprocess.run(["pgrep", *selection], capture_output=True).stdout.split()))


def test_local_workers_with_one_killed(assert_as_undisturbed, monkeypatch):
    killed = kill_a_worker_midway(
        monkeypatch, lambda: processes("-P", str(os.getpid()), "-f", "popen_loky")
    )
    assert_as_undisturbed(run(workers=2))
    assert killed


def test_ray_with_a_gpu_for_each_run_and_a_worker_killed(
    assert_as_undisturbed, monkeypatch, server_port
):
    ray = pytest.importorskip("ray")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(num_cpus=2, num_gpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
    gpus_free = []

    def busy_workers():
        found = wait_until(lambda: processes("-f", "^ray::_run_on_ray"))
        gpus_free.append(
            wait_until(lambda: [0] if not ray.available_resources().get("GPU") else None)
        )
        return found

    killed = kill_a_worker_midway(monkeypatch, busy_workers)
    try:
        assert_as_undisturbed(run(ray="auto", tracking_uri=f"http://127.0.0.1:{server_port}"))
    finally:
        ray.shutdown()
    assert killed
    assert gpus_free == [[0]]


@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_a_ray_address_where_nothing_listens_is_refused(store, scheme):
    pytest.importorskip("ray")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(studies.StudyError, match=r"Connecting to Ray at .* refused"):
            studies.ablate("digits-classifier", epochs=1, ray=address, **QUIET)
