"""The README's and the manual's examples run, and their links lead somewhere."""

import re
import shlex

import keras
import pytest

import keras_optim
from keras_optim import cli
from keras_optim.cli import arguments
from keras_optim.optimizers import BY_NAME
from tests.helpers import ROOT, regression

pytestmark = pytest.mark.once

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(store, page):
    """A page may assume the imports, a model and its data."""
    x, y = regression(64)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    before = model.get_weights()[0]
    namespace = {"keras": keras, "keras_optim": keras_optim, "model": model, "x": x, "y": y}
    for block in blocks(page, "python"):
        exec(block, namespace)
    assert "result" in namespace or (model.get_weights()[0] != before).any()


COMMANDS = [
    shlex.split(line.partition("keras-optim ")[2], comments=True)
    for page in PAGES
    for line in "".join(blocks(page, "sh")).splitlines()
    if "keras-optim " in line
]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_commands_are_accepted(words):
    if words[0] in ("ablate", "compare"):
        assert cli.main([*words, "--dry-run"]) == 0
    else:
        assert arguments.parser().parse_args(words).command == words[0]


@every_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_gives_each_optimizers_real_defaults():
    calls = re.findall(
        r"^\| `(\w+)(\(\d.*?\))` \|", (ROOT / "docs/optimizers.md").read_text(), re.M
    )
    assert sorted(name.lower() for name, _ in calls) == sorted(BY_NAME)
    for name, arguments_text in calls:
        documented = eval(name + arguments_text, {name: BY_NAME[name.lower()]}).get_config()
        assert documented == BY_NAME[name.lower()](name=documented["name"]).get_config()
