"""The command line's grammar."""

import argparse
import contextlib
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import keras_optim
from keras_optim.cli.environment import BACKENDS
from keras_optim.studies.plan.design import parse_value
from keras_optim.studies.plan.ranges import between


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # Defaults stay with the functions that are called.
        super().__init__(**kwargs, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        without_credentials = re.sub(r"://\S*@", "://", message)
        self.exit(2, f"keras-optim: error: {without_credentials}\n")


def _number(kind: type, wanted: str, fits: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text.replace("−", "-"))
        except ValueError:
            value = math.nan
        if not fits(value):
            raise argparse.ArgumentTypeError(f"'{text}' is not {wanted}")
        return value

    return parse


def _doubtful_comma(text: str, are_whole: bool) -> str | None:
    """A comma that may lie within one number, as in `2,5e-4` or `1,000`, and not between two."""
    start, end = r"(?<![\w.+−-])", r"(?![\w.])"
    patterns = [rf"{start}\d+,0\d+"]
    if are_whole:
        patterns.append(rf"^[1-9],\d{{3}}{end}")
    elif "." not in text:
        patterns += [rf"{start}[1-9]\d*,\d+[eE][\d+−-]+", rf"{start}0,\d+{end}"]
        patterns += [] if "e" in text.lower() else [r"\d+,\d+"]
    else:
        patterns.append(rf"{start}0,9\d*{end}")
    found = re.search("|".join(patterns), text)
    return found[0] if found else None


def _list_of(parse: Callable[[str], Any], are_whole: bool = False) -> Callable[[str], list[Any]]:
    def parse_all(text: str) -> list[Any]:
        if comma := _doubtful_comma(text := text.strip("[]() "), are_whole):
            kind, one = ("thousands", "") if are_whole else ("decimal", ".")
            raise argparse.ArgumentTypeError(
                f"'{comma}' may hold a {kind} comma: write {comma.replace(',', one)} for one "
                f"number, or {comma.replace(',', ' ')} for two"
            )
        return [parse(item) for item in re.split(r"[,;\s]+", text) if item]

    return parse_all


class _Extend(argparse.Action):
    """Joins `1e-4,1e-3`, `1e-4, 1e-3` and `1e-4 1e-3` into one list."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        joined = [*getattr(namespace, self.dest, []), *(item for part in values for item in part)]
        if not joined:
            parser.error(f"argument {option}: needs at least one value")
        setattr(namespace, self.dest, joined)


def _tuned_values(option: str, text: str, earlier: Any) -> Any:
    """A range, or the list so far with more values."""
    parse = functools.partial(parse_value, option)
    ends = re.split(r"\.\.+|…", text.strip("[]() "))
    if not isinstance(earlier, list) or (len(ends) > 1 and (earlier or len(ends) > 2)):
        raise ValueError(f"give `{option}` one range, as LOW..HIGH, or a list, but not both")
    if len(ends) == 2:
        return between(*map(parse, ends))
    # For a size or a count, `16,32` can only be a list. For `clipnorm`, `1,5` may be one number.
    is_real = re.search(r"beta|decay|momentum|rho|epsilon|clip|rate|^lr$|dropout", option)
    are_whole = option == "warmup" or not (is_real or re.search(r"[.eE]|\b0,", text))
    return earlier + _list_of(parse, are_whole)(text)


class _Tune(argparse.Action):
    """`beta_2=0.95,0.999` or `beta_2=0.9..0.999` for all arms, `sgd:momentum=0,0.9` for one."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        if "=" not in values[0]:
            parser.error(f"argument {option}: write '{values[0]}' as OPTION=VALUE,VALUE")
        tune = getattr(namespace, self.dest, {})
        for word in re.sub(r"\s*(\.\.+|…)\s*", r"\1", "\n".join(values)).split("\n"):
            typed, equals, text = word.rpartition("=")
            if equals:
                arm, _, name = (part.strip() for part in typed.rpartition(":"))
                name = name.replace("-", "_")
                space = tune.setdefault(arm, {}) if arm else tune
            try:
                space[name] = _tuned_values(name.lower(), text, space.get(name, []))
            except (argparse.ArgumentTypeError, ValueError) as error:
                parser.error(f"argument {option}: {error}")
        setattr(namespace, self.dest, tune)


def _whole(low: int, high: int) -> Callable[[str], int]:
    return _number(int, f"a whole number from {low} to {high:,}", lambda n: low <= n <= high)


def _add_store(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tracking-uri", metavar="URI", help="default: $MLFLOW_TRACKING_URI, or mlruns/mlflow.db")
    add("--experiment", metavar="NAME", help="the MLflow experiment (new studies: keras-optim)")


def _target(text: str) -> float | str:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text.removesuffix("%"))):
            return value / 100 if text.endswith("%") else value
    return text


def _add_judging(parser: argparse.ArgumentParser) -> None:
    add, size = parser.add_argument, _number(float, "a number ≥ 0", lambda n: 0 <= n < math.inf)
    add(
        "--margin",
        type=size,
        metavar="X",
        help="arms this close are equal (default: 1%% of the figure)",
    )
    add(
        "--target",
        type=_target,
        metavar="X",
        help="the monitor's value to count steps to, or an arm",
    )


def _add_study(parser: argparse.ArgumentParser, problem: str) -> None:
    add = parser.add_argument

    def add_list(flag: str, parse: Callable[[str], Any], help: str) -> None:
        listed = _list_of(parse, are_whole=flag == "--warmup")
        add(flag, type=listed, nargs="+", action=_Extend, metavar="A,B", help=help)

    rate = _number(float, "a positive, finite number", lambda rate: 0 < rate < math.inf)
    beta = _number(float, "a number from 0 up to, but not including, 1", lambda b: 0 <= b < 1)
    add(
        "--problem",
        help="digits-vae, digits-classifier, text-transformer, text-transformer-large, "
        "path/to/file.py:function or package.module:function "
        f"(default: {problem})",
    )
    add_list("--learning-rates", rate, "default: a search finds each arm's own")
    add_list("--beta-1", beta, "one value, or several to sweep")
    add_list("--beta-2", beta, "one value, or several to sweep")
    add_list(
        "--schedules",
        str.lower,
        "constant, step, exponential, inverse_time, linear, cosine, one_cycle, warmup_stable_decay",
    )
    add_list("--warmup", _whole(0, 10**9), "updates of linear warm-up")
    add(
        "--seeds",
        type=_whole(1, 25_000),
        metavar="N",
        help="exactly N (default: 3, and up to 10 where a comparison is open)",
    )
    minutes = _number(float, "a positive number", lambda count: 0 < count < math.inf)
    add("--minutes", type=minutes, metavar="N", help="stop then, with the best answer so far")
    add("--no-prune", dest="prune", action="store_false", help="let hopeless runs train to the end")
    add("--epochs", type=_whole(1, 5_000_000), metavar="N", help="default: the problem's own")
    add(
        "--extend",
        type=_whole(0, 20),
        metavar="N",
        help="the most rates to add past an end of those listed, if the best is there (default: 3)",
    )
    add("--monitor", metavar="METRIC", help="such as val_accuracy (default: val_loss)")
    add("--mode", type=str.lower, choices=("auto", "min", "max"), help="which way is better")
    add(
        "--at",
        type=str.lower,
        choices=("last", "best"),
        help="the epoch that counts (default: last)",
    )
    add(
        "--tune",
        nargs="+",
        action=_Tune,
        metavar="[ARM:]OPTION=A,B",
        help="tune an option, schedule, warmup, batch_size or a keyword of build_model, over a "
        "list or a range LOW..HIGH, within each arm or within one",
    )
    add(
        "--budget",
        type=_whole(1, 1000),
        metavar="N",
        help="the most settings an arm tries (default: 12, or 30 with a range)",
    )
    _add_judging(parser)
    add("--backend", type=str.lower, choices=BACKENDS, help="default: Keras', or one installed")
    add("--workers", type=_whole(1, 256), metavar="N", help="train in N local processes")
    add("--ray", metavar="ADDRESS", help="train on a Ray cluster")
    gpus = _number(float, "a number ≥ 0", lambda count: 0 <= count < math.inf)
    add("--gpus-per-run", type=gpus, metavar="N", help="on Ray (default: 1 if it has any)")
    add("--output", metavar="FOLDER", help="where the figure goes (default: results)")
    add("--dry-run", action="store_true", help="print the plan's size and stop")
    _add_store(parser)


def parser() -> argparse.ArgumentParser:
    root = _Parser(prog="keras-optim", description="Fair optimizer studies, tracked in MLflow.")
    root.add_argument("--version", action="version", version=keras_optim.__version__)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=help, description=help)

    ablate = command("ablate", "tune and compare the modes of bias correction")
    ablate.add_argument("--optimizer", metavar="NAME[:OPTION=VALUE,...]", help="default: adam")
    ablate.add_argument(
        "--controls", action="store_true", help="add uncorrected arms with warm-up and a schedule"
    )
    ablate.add_argument(
        "--modes",
        type=_list_of(str.lower),
        nargs="+",
        action=_Extend,
        metavar="A,B",
        help="some of both, first, second and none; the first is the reference",
    )
    _add_study(ablate, "digits-vae")

    compare = command(
        "compare", "tune each optimizer, and compare it with the first, or one with its defaults"
    )
    compare.add_argument(
        "optimizers",
        nargs="+",
        metavar="OPTIMIZER",
        help="such as adam, lookahead+adamw or rmsprop:momentum=0.9",
    )
    _add_study(compare, "digits-classifier")

    report = command("report", "rebuild a study's report from the store, without training")
    report.add_argument(
        "--output",
        type=Path,
        action="append",
        metavar="FILE",
        help=".html, .csv or .json; may be repeated (default: all three, in results/)",
    )
    report.add_argument(
        "--target-loss",
        type=_number(float, "a finite number", math.isfinite),
        metavar="LOSS",
        help="as --target, for a study that monitors a loss",
    )
    _add_judging(report)

    ui = command("ui", "start MLflow on loopback, and link to a study's pages")
    for reader in (report, ui):
        reader.add_argument(
            "--port", type=_whole(1, 65_535), help="of `ui` (default: its last, or 5000)"
        )
        reader.add_argument("--study", metavar="ID", help="default: the one that ran last")
        _add_store(reader)

    diagnose = command("diagnose", "say what went wrong in a logged run, and draw it")
    diagnose.add_argument(
        "run_id", nargs="?", metavar="RUN", help="its ID or name (default: the latest)"
    )
    diagnose.add_argument(
        "--output", type=Path, metavar="FILE", help="an .svg file (default: in results/)"
    )
    _add_store(diagnose)

    deliver = command("deliver", "send the points that MLflowLogger saved during an outage")
    deliver.add_argument("folder", type=Path)
    deliver.add_argument("--tracking-uri", metavar="URI", help="default: where they were bound")
    return root
