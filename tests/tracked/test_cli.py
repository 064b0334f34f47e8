import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from keras_optim import cli, studies
from keras_optim.cli import arguments, environment
from tests.helpers import run_python
from tests.tracked.support import stored_runs

pytestmark = pytest.mark.once


def exit_status(words):
    try:
        return cli.main(words)
    except SystemExit as stop:
        return stop.code


def test_a_whole_study_prints_its_table_and_no_noise(store):
    options = "--problem digits-classifier --learning-rates 1e-2 --seeds 2 --epochs 1".split()  # noqa: SIM905
    command = [sys.executable, "-m", "keras_optim", "compare", "adam", "rmsprop:momentum=0.9"]
    finished = subprocess.run([*command, *options], capture_output=True, text=True, check=True)
    assert [line.split()[-2] for line in finished.stderr.splitlines()] == ["4/4"]
    assert "By val_loss over 2 seeds, at a rate of 1e-2" in finished.stdout
    assert finished.stdout.split("\n\n")[2].startswith("optimizer = keras_optim.")
    assert len(list(Path("results").glob("*.png"))) == 1
    assert {run.data.params.get("momentum") for run in stored_runs(store)} == {None, "0.9"}


def test_neither_workers_nor_an_unused_tensorflow_make_noise(store):
    pytest.importorskip("jax")
    options = "--problem digits-classifier --learning-rates 1e-2 --seeds 1 --epochs 1 --workers 2"
    command = [sys.executable, "-m", "keras_optim", "compare", "adam", "sgd", "--backend", "jax"]
    command += options.split()
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [line.split()[-2] for line in finished.stderr.splitlines()] == ["2/2"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--warmup 0,900", [0, 900]),
        ("--warmup 0,100,500", [0, 100, 500]),
        ("--beta-1 0,0.9", [0, 0.9]),
        ("--learning-rates 0.3,1,3", [0.3, 1, 3]),
        ("--learning-rates 1e-1,1,3", [0.1, 1, 3]),
    ],
)
def test_commas_that_can_only_separate(words, expected):
    parsed = vars(arguments.parser().parse_args(["ablate", *words.split()]))
    assert parsed[words.split()[0][2:].replace("-", "_")] == expected


@pytest.mark.parametrize("word", ["--help", "--version", "ablate"])
def test_without_the_extra_the_command_says_what_to_install(monkeypatch, capsys, word):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert cli.main([word]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("pip install '.[tracking]'")


def test_what_to_tune_as_people_type_it():
    words = "--tune weight-decay=0,1e-2, 0.1 sgd:momentum=0.9:nesterov=true,false"
    words += " --tune schedule=[Cosine,linear] warmup=0,900 clipnorm=none;1"
    assert arguments.parser().parse_args(["compare", "adam", *words.split()]).tune == {
        "weight_decay": [0, 0.01, 0.1],
        "sgd:momentum=0.9": {"nesterov": [True, False]},
        "schedule": ["cosine", "linear"],
        "warmup": [0, 900],
        "clipnorm": [None, 1],
    }


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("batch_size=16,32,64", [16, 32, 64]),
        ("batch_size=64,128", [64, 128]),
        ("depth=1,2", [1, 2]),
        ("weight_decay=1e-4..1", studies.between(1e-4, 1)),
        ("weight_decay=1e-4 .. 1", studies.between(1e-4, 1)),
        ("weight_decay=[1e−4…1]", studies.between(1e-4, 1)),
        ("beta_2=0.9...0.99", studies.between(0.9, 0.99)),
    ],
)
def test_sizes_and_ranges_as_people_type_them(typed, expected):
    tune = arguments.parser().parse_args(["compare", "adam", "--tune", *typed.split()]).tune
    assert list(tune.values()) == [expected]


def test_help_loads_nothing_heavy():
    code = """
    import sys
    from keras_optim import cli
    try:
        cli.main(["ablate", "--help"])
    except SystemExit:
        print(sorted({"keras", "mlflow", "numpy"} & sys.modules.keys()))
    """
    assert run_python(code).endswith("[]\n")


@pytest.mark.parametrize(
    "typed",
    [
        ["1e-4,1e-3"],
        ["1e-4,", "1e-3"],
        ["1E-4", "0.001"],
        ["[1e-4, 1e-3]"],
        ["1e−4;1e-3,"],
        ["0.0001,0.001"],
    ],
)
def test_lists_as_people_type_them(typed):
    parsed = arguments.parser().parse_args(["ablate", "--learning-rates", *typed])
    assert parsed.learning_rates == [1e-4, 1e-3]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("ablate --learning-rates 1e-3,fast", "'fast' is not a positive"),
        ("ablate --learning-rates 0,001", "decimal comma"),
        ("ablate --learning-rates 2,5e-4", "write 2.5e-4 for one number"),
        ("ablate --learning-rates 1e-4;2,5e-4", "decimal comma"),
        ("ablate --learning-rates 1,5", "decimal comma"),
        ("ablate --warmup 1,000", "thousands comma"),
        ("ablate --warmup 1,500", "thousands comma"),
        ("ablate --learning-rates nan", "'nan'"),
        ("ablate --beta-2 1", "--beta-2"),
        ("ablate --beta-1 0,9", "decimal comma"),
        ("ablate --seeds 0", "--seeds"),
        ("ablate --seeds 1000000000", "--seeds"),
        ("ablate --seeds 9000", "limit of 50,000 runs"),
        ("ablate --modes both,neither", "'neither'"),
        ("ablate --modes none", "at least two"),
        ("ablate --tune 0.9", "OPTION=VALUE"),
        ("ablate --tune beta_2=0,95", "decimal comma"),
        ("ablate --tune beta_2=0.9,1.5", "`beta_2` must be"),
        ("ablate --tune beta_3=0.9", "`beta_3` to tune"),
        ("ablate --tune lr=0.1", "always tuned"),
        ("ablate --tune sgd:momentum=0.9", "the arms are 'both'"),
        ("ablate --tune bias_correction=none", "can't be tuned"),
        ("ablate --warmup 0,50 --tune warmup=0,50", "can't be tuned"),
        ("ablate --target adam", "`target`"),
        ("compare adam sgd --monitor val_f1", "no metric 'val_f1'. Monitor val_"),
        ("ablate --epochs 1.5", "--epochs"),
        ("ablate --backend numpy", "--backend"),
        ("ablate --problem mnist", "no problem 'mnist'"),
        ("ablate --problem missing.py:problem", "no file 'missing.py'"),
        ("ablate --problem json:nothing", "no function 'nothing'"),
        ("ablate --problem os:getcwd", "must return a Problem"),
        ("ablate --optimizer sgd", "no `bias_correction`"),
        ("ablate --optimizer lamb --controls", "controls need"),
        ("ablate --schedules cosinus", "'cosinus'"),
        ("ablate --tracking-uri localhost:5000", "http://HOST:PORT"),
        ("ablate --workers 2 --ray auto", "not both"),
        ("compare adam --tune beta_2=0.99..0.9", "not below"),
        ("compare adam --tune beta_2=0.9..1", "`beta_2` must be"),
        ("compare adam --tune beta_2=0.9..0.99 0.5", "not both"),
        ("compare adam --tune weight_decay=0,1..0,5", "two finite numbers"),
        ("compare adam --tune clipnorm=1,5", "decimal comma"),
        ("compare adam --tune batch_size=0,32", "decimal comma"),
        ("compare adam --tune batch_size=32,1.5", "`batch_size` must be"),
        ("compare adam --tune width=-8,32", "`build_model`"),
        ("compare adam --minutes 0", "--minutes"),
        ("compare lookbehind+adam", "no modifier 'lookbehind'"),
        ("compare lookahead", "as in lookahead+adamw"),
        ("compare adam adam", "listed twice"),
        ("compare adam adma", "no optimizer 'adma'"),
        ("compare adam rmsprop:momentum", "option=value"),
        ("compare adam rmsprop:lr=0.1", "chooses the rate"),
        ("compare sgd momentum --beta-1 0.5", "has a `beta_1`"),
        ("report --study nothing", "no study 'nothing'"),
        ("report --output report.pdf", ".html, .csv, .json"),
        ("ui --tracking-uri missing/mlflow.db", "no store"),
        ("deliver nowhere", "nothing to deliver"),
    ],
)
def test_a_bad_value_gets_one_line_and_no_run(store, capsys, words, cause):
    assert exit_status(words.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not stored_runs(store)


def test_a_dry_run_prints_the_size_and_writes_nothing(capsys):
    assert cli.main(["compare", "ADAM:amsgrad=true", "sgd", "--beta-1", "0,0.9", "--dry-run"]) == 0
    assert "3 arms with 3 seeds and a search for the rate: about 30 runs" in capsys.readouterr().out
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("installed", "configured", "variable", "expected"),
    [
        (["jax", "torch"], "torch", None, "torch"),
        (["jax", "torch"], "tensorflow", None, "jax"),
        (["jax", "torch"], "torch", "jax", "jax"),
        (["jax"], "jax", "torch", "pip install torch"),
        ([], "tensorflow", None, "No backend is installed"),
    ],
)
def test_the_choice_of_backend(monkeypatch, installed, configured, variable, expected):
    Path("keras.json").write_text(json.dumps({"backend": configured}))
    monkeypatch.setenv("KERAS_HOME", ".")
    monkeypatch.setenv("KERAS_BACKEND", variable or "")
    monkeypatch.setattr(importlib.util, "find_spec", installed.__contains__)
    if " " in expected:
        with pytest.raises(ValueError, match=expected):
            environment.choose_backend(None)
    else:
        assert environment.choose_backend(None) == expected
