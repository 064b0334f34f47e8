"""The README's and the manual's examples run, and their links lead somewhere."""

import doctest
import inspect
import re
import shlex

import keras
import pytest

import keras_optim
from keras_optim import cli
from keras_optim.cli import arguments
from keras_optim.optimizers import BY_NAME
from keras_optim.studies.plan.options import Options
from tests.helpers import ROOT, blocks, regression

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def on_its_backend(page):
    needs_jax = "import jax" in page.read_text()
    return pytest.param(page, marks=pytest.mark.backend("jax") if needs_jax else pytest.mark.once)


@pytest.mark.parametrize(
    "page", [on_its_backend(p) for p in PAGES if blocks(p, "python")], ids=lambda p: p.name
)
def test_python_examples_run_and_print_what_is_shown(store, page, capsys):
    """A page may assume the imports, a model and its data. keras-hub is for `tests/hub/`."""
    x, y = regression(64)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    before = model.get_weights()[0]
    namespace = {"keras": keras, "keras_optim": keras_optim, "model": model, "x": x, "y": y}
    examples = re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", page.read_text(), re.S)
    for block, shown in examples:
        if "keras_hub" not in block:
            exec(block, namespace)
            printed = capsys.readouterr().out
            assert not shown or doctest.OutputChecker().check_output(
                shown, printed, doctest.ELLIPSIS
            ), printed
    assert "result" in namespace or (model.get_weights()[0] != before).any()


COMMANDS = [
    shlex.split(line.partition("keras-optim ")[2], comments=True)
    for page in PAGES
    for line in "".join(blocks(page, "sh")).splitlines()
    if "keras-optim " in line
]


@pytest.mark.once
@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_commands_are_accepted(words):
    if words[0] in ("ablate", "compare"):
        assert cli.main([*words, "--dry-run"]) == 0
    else:
        assert arguments.parser().parse_args(words).command == words[0]


@pytest.mark.once
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.once
def test_the_reference_gives_each_optimizers_real_defaults():
    calls = re.findall(
        r"^\| `(\w+)(\(\d.*?\))` \|", (ROOT / "docs/optimizers.md").read_text(), re.M
    )
    assert sorted(name.lower() for name, _ in calls) == sorted(BY_NAME)
    for name, arguments_text in calls:
        documented = eval(name + arguments_text, {name: BY_NAME[name.lower()]}).get_config()
        assert documented == BY_NAME[name.lower()](name=documented["name"]).get_config()


def public_callables():
    modules = [keras_optim, keras_optim.studies, keras_optim.tracking, keras_optim.problems]
    named = [getattr(module, name) for module in modules for name in module.__all__]
    classes = [keras_optim.Muon, keras_optim.tracking.MLflowLogger, keras_optim.studies.Result]
    named += [
        member for cls in classes for _, member in inspect.getmembers(cls, inspect.isfunction)
    ]
    named += [*vars(keras_optim.schedules).values(), Options]
    return [
        each
        for each in named
        if callable(each)
        and getattr(each, "__module__", "").startswith("keras_optim")
        and not (inspect.isclass(each) and issubclass(each, Exception))
        and not each.__name__.startswith("_")
    ]


@pytest.mark.once
def test_every_public_argument_is_documented():
    manual = " ".join(page.read_text() for page in PAGES)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    missing = [
        f"{each.__qualname__}({name})"
        for each in public_callables()
        for name in inspect.signature(each).parameters
        if name != "self" and not re.search(rf"\b{name}\b", f"{code} {inspect.getdoc(each)}")
    ]
    assert missing == []
