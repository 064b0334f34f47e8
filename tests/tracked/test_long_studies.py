"""Killed studies, workers and Ray all end with the results of one undisturbed process."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import keras
import pandas as pd
import pytest

from keras_optim import studies
from keras_optim.studies.records.runs import Records
from keras_optim.studies.run import cluster, run_queue, runner
from tests.tracked.support import QUIET, linear_problem, stored_runs, wait_until

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("children_without_tensorflow")]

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
        result = run(experiment="undisturbed")
        undisturbed.update(runs=result.runs[COLUMNS], study=result.design.study)

    def check(result):
        pd.testing.assert_frame_equal(result.runs[COLUMNS], undisturbed["runs"], check_exact=True)
        assert len(stored_runs(store)) == 24
        assert result.design.study == undisturbed["study"]

    return check


def start_command():
    command = [sys.executable, "-m", "keras_optim", "ablate", "--problem", SOURCE, "--extend", "0"]
    command += ["--seeds", "3"]
    return subprocess.Popen([*command, "--learning-rates", "0.01,0.1"])


def test_two_copies_at_once_train_each_run_once(store, assert_as_undisturbed):
    process = start_command()
    wait_until(lambda: stored_runs(store))
    process.send_signal(signal.SIGSTOP)
    threading.Timer(4, process.send_signal, [signal.SIGCONT]).start()
    result = run()
    assert process.wait() == 0
    assert_as_undisturbed(result)
    assert not store.client.search_runs([result.records.experiment_id], run_view_type=2)


def test_a_run_that_another_machine_is_training_is_left_alone(store):
    def study():
        return studies.compare(
            ["sgd", "adam"], linear_problem(), learning_rates=0.1, seeds=1, **QUIET
        )

    theirs, ours = study().runs["run_id"]
    for run_id in (theirs, ours):
        store.client.update_run(run_id, "RUNNING")
    store.client.set_tag(theirs, "keras_optim.machine", "elsewhere")
    assert study().is_complete
    stages = [store.client.get_run(each).info.lifecycle_stage for each in (theirs, ours)]
    assert stages == ["active", "deleted"]


def test_a_long_run_shows_while_it_trains(store, monkeypatch):
    monkeypatch.setattr(runner, "REPORT_SECONDS", 0)
    seen = []

    def look(epoch, logs):
        if epoch == 2:
            running = wait_until(
                lambda: [
                    r
                    for r in stored_runs(store)
                    if r.info.status == "RUNNING" and "val_loss" in r.data.metrics
                ]
            )
            seen.append(running[0].info.run_name)

    monkeypatch.setattr(keras.callbacks.TerminateOnNaN, "on_epoch_end", staticmethod(look))
    problem = linear_problem(callbacks=lambda: [keras.callbacks.TerminateOnNaN()])
    result = studies.compare(["sgd", "adam"], problem, learning_rates=0.1, seeds=1, **QUIET)
    assert seen[0] == "sgd 1e-1 s0"
    assert list(result.curves("sgd", "loss").index) == list(range(1, 13))
    assert {run.info.status for run in stored_runs(store)} == {"FINISHED"}


def test_resuming_after_kill_9(store, assert_as_undisturbed):
    process = start_command()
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

    monkeypatch.setattr(run_queue, "WRITES_AHEAD", 0)
    monkeypatch.setattr(Records, "write", write_and_kill)
    return killed


def processes(*selection):
    return list(map(int, subprocess.run(["pgrep", *selection], capture_output=True).stdout.split()))


@pytest.mark.filterwarnings("error:A worker was restarted")
def test_local_workers_get_a_gpu_each_and_one_is_killed(assert_as_undisturbed, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setenv("LOKY_MAX_MEMORY_LEAK_SIZE", "1")  # As if the model were large.
    monkeypatch.setattr(runner.Runner, "__init__", None)  # This process must build no model.
    dealt = []

    def workers():
        found = processes("-P", str(os.getpid()), "-f", "popen_loky")
        dealt.extend(
            re.search("CUDA_VISIBLE_DEVICES=([^\0]*)", Path(f"/proc/{each}/environ").read_text())[1]
            for each in found
        )
        return found

    killed = kill_a_worker_midway(monkeypatch, workers)
    assert_as_undisturbed(run(workers=2))
    assert killed
    assert sorted(dealt) == ["5", "7"]


@pytest.mark.parametrize(
    ("asked", "on_a_node", "within_reach", "expected"),
    [(None, 0, 8, 1), (None, 4, None, 1), (None, 0, 0, 0), (0.5, 0, 8, 0.5), (2, 0, None, 2)],
)
def test_a_cluster_that_has_yet_to_scale_up(asked, on_a_node, within_reach, expected):
    assert cluster.gpus_for_a_run(asked, on_a_node, within_reach) == expected


def test_ray_with_a_gpu_for_each_run_and_a_worker_killed(
    assert_as_undisturbed, monkeypatch, server_port
):
    ray = pytest.importorskip("ray")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Without this file, Ray asks the metadata addresses of cloud providers where it is running.
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    ray.init(num_cpus=2, num_gpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
    gpus_free = []

    def busy_workers():
        found = wait_until(lambda: processes("-f", "^ray::Worker"))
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
