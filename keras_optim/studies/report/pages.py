"""A study's pages in MLflow, and the commands that lead to them."""

import contextlib
import json
import re
import shlex
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keras_optim.studies.analysis.findings import Findings
from keras_optim.studies.records.runs import JUDGED
from keras_optim.studies.report import colours, summary
from keras_optim.tracking.store import links
from keras_optim.tracking.store import uri as uris
from keras_optim.tracking.store.client import DEFAULT_EXPERIMENT, Store

_VIEW_TAG = "mlflow.sharedViewState."
_VERDICT_TAG = "keras_optim.verdict_of"


def _port_file(store: Store) -> Path | None:
    return store.database and store.database.with_name(f"{store.database.name}.port")


def remember_port(store: Store, port: int) -> None:
    """So that reports link to where `ui` last showed this store."""
    if (path := _port_file(store)) and port != last_port(store):
        with contextlib.suppress(OSError):
            path.write_text(str(port))


def last_port(store: Store) -> int:
    with contextlib.suppress(OSError, ValueError):
        if path := _port_file(store):
            return int(path.read_text())
    return links.DEFAULT_PORT


def needs_ui(findings: Findings) -> bool:
    return not uris.has_own_pages(findings.records.store.address)


def command(findings: Findings, name: str, port: int | None = None) -> str:
    """`report` or `ui` for this study, from any folder."""
    words = ["keras-optim", name, "--study", findings.design.study]
    store = findings.records.store
    words += ["--tracking-uri", store.address]
    if (experiment := store.name_of(findings.records.experiment_id)) != DEFAULT_EXPERIMENT:
        words.append(f"--experiment={experiment}")
    return shlex.join(words + ["--port", str(port)] * (port is not None))


def _verdict_run(findings: Findings) -> str | None:
    """The ID of the study's own run, which holds its verdict and its figure."""
    records = findings.records
    query = f"tags.`{_VERDICT_TAG}` = '{findings.design.study}'"
    with records.store.guarded():
        found = records.store.client.search_runs([records.experiment_id], query, max_results=1)
    return found[0].info.run_id if found else None


def of_arms(findings: Findings, port: int) -> dict[str, str]:
    base, experiment = (
        links.base(findings.records.store.address, port),
        findings.records.experiment_id,
    )
    return {arm: links.run(base, experiment, run) for arm, run in findings.featured_runs().items()}


def _views(findings: Findings) -> dict[str, dict[str, Any]]:
    """Each list of runs, in the terms of MLflow's shared views."""
    judging = findings.judging
    is_judged = any(JUDGED + judging.key in arm.featured.metrics for arm in findings.arms.values())
    metric = JUDGED * is_judged + judging.key

    def charts(run_ids: Iterable[str], metrics: list[str], scale: str = "linear") -> dict[str, Any]:
        listed = ", ".join(f"'{run_id}'" for run_id in run_ids)
        line = {"type": "LINE", "xAxisKey": "step", "metricSectionId": "all", "lineSmoothness": 0}
        cards = [
            {
                **line,
                "uuid": name,
                "metricKey": name,
                "runsCountToCompare": 100,
                "displayPoints": True,
                "xAxisScaleType": scale,
            }
            for name in dict.fromkeys(metrics)
        ]
        return {
            "searchFilter": f"attributes.run_id IN ({listed})",
            "runsHiddenMode": "SHOW_ALL",
            "globalLineChartConfig": {"xAxisKey": "step", "lineSmoothness": 0},
            "compareRunCharts": cards,
            "compareRunSections": [
                {"uuid": "all", "name": "Curves", "display": True, "columns": 1}
            ],
            "chartsSearchFilter": f"^({'|'.join(map(re.escape, dict.fromkeys(metrics)))})$",
        }

    columns = [
        f"metrics.`{metric}`",
        "params.`learning_rate`",
        "tags.`diverged`",
        "tags.`collapsed`",
    ]
    return {
        "Loss curves": charts(findings.featured_runs().values(), [judging.key, "val_loss", "loss"]),
        "Step sizes": charts(findings.step_size_runs().values(), ["update_norm"], "log"),
        "All runs": {
            "searchFilter": findings.records.query,
            "orderByKey": columns[0],
            "orderByAsc": judging.mode == "min",
            "selectedColumns": columns,
        },
    }


def _view_key(findings: Findings, label: str) -> str | None:
    """None where a study stores no views: in format 1, unfinished, or on a managed service."""
    design, address = findings.design, findings.records.store.address
    is_managed = uris.is_azure(address) or uris.is_databricks(address)
    is_stored = design.setup and design.is_complete and not is_managed
    return f"{design.study}-{label.split()[0].lower()}" if is_stored else None


def of_study(findings: Findings, port: int) -> dict[str, str]:
    base, experiment = (
        links.base(findings.records.store.address, port),
        findings.records.experiment_id,
    )
    pages = {}
    if home := _verdict_run(findings):
        pages["Verdict"] = links.run(base, experiment, home)
    for label, view in _views(findings).items():
        if key := _view_key(findings, label):
            query = {"viewStateShareKey": key}
        else:
            query = {name: view[name] for name in ("searchFilter", "orderByKey") if name in view}
            query |= {"orderByAsc": json.dumps(view["orderByAsc"])} if "orderByAsc" in view else {}
        query |= {"compareRunsMode": "CHART" if "compareRunCharts" in view else "TABLE"}
        pages[label] = links.table(base, experiment, **query)
    return pages


def publish(findings: Findings, figure: bytes) -> None:
    """Store the views, colour their runs, and give the verdict and the figure a run."""
    records, store = findings.records, findings.records.store
    for label, view in _views(findings).items():
        if key := _view_key(findings, label):
            with store.guarded():
                store.client.set_experiment_tag(
                    records.experiment_id, _VIEW_TAG + key, json.dumps(view)
                )
    design = findings.design
    for arm, run_id in [*findings.featured_runs().items(), *findings.step_size_runs().items()]:
        records.tag(run_id, {"mlflow.runColor": colours.of(design, arm)})
    for trial in findings.collapsed:
        name = f"collapsed: {design.name_of(trial)}"
        run_id = findings.arms[trial.arm].records[trial].run_id
        records.tag(run_id, {"collapsed": "true", "mlflow.runName": name})
    home = _verdict_run(findings) or store.create_run(
        records.experiment_id, f"Verdict: {design.title}", {_VERDICT_TAG: design.study}
    )
    with tempfile.TemporaryDirectory() as folder, store.guarded():
        (path := Path(folder, "figure.png")).write_bytes(figure)
        store.client.log_artifact(home, path)
        store.client.set_terminated(home)
    records.tag(home, {"mlflow.note.content": _note(findings, home)})


def _as_text(line: str) -> str:
    """Names must not turn into Markdown or HTML. MLflow's page is wider than a small screen."""
    rows = textwrap.wrap(line, 80, break_long_words=False, break_on_hyphens=False)
    escaped = (re.sub(r"[\\`*_\[\]<>&#!|~]", lambda m: f"&#{ord(m[0])};", row) for row in rows)
    return " <br>".join(escaped)


def _note(findings: Findings, run_id: str) -> str:
    code = "\n".join(f"    {line}" for line in summary.recommended_code(findings).splitlines())
    parts = [f"**{_as_text(findings.design.title)}**", _as_text(findings.advice), code]
    parts += [
        _as_text(findings.verdict),
        f'<img src="get-artifact?path=figure.png&run_uuid={run_id}" width="480" alt="figure.png">',
    ]
    return "\n\n".join(filter(None, parts))
