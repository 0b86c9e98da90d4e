"""Trials out to a file, and estimates back, for estimators that are written elsewhere."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from fas_jax.aperture import Aperture
from fas_jax.errors import InputError, check_choice
from fas_jax.evaluation.axes import read_labelled
from fas_jax.evaluation.entrants import Estimators, read_makers, training_key
from fas_jax.evaluation.link import Link
from fas_jax.evaluation.plan import Plan
from fas_jax.evaluation.report import results_table, write_report
from fas_jax.evaluation.scores import add_trials, net_rates, new_totals, summarise, trial_terms
from fas_jax.evaluation.sweep import sweep
from fas_jax.io.formats import check_destination, read_variables, write_variables
from fas_jax.io.observations import MAT_VERSIONS, read_estimates
from fas_jax.io.output import PathLike, optional_folder
from fas_jax.observation import Estimate
from fas_jax.parallel import batch_size, batches
from fas_jax.pytree import fingerprint
from fas_jax.streams import Stream

FORMAT_VERSION = 1
MAX_VALUES = 2**28  # 2 GB for each complex array


def write_trials(
    output: PathLike, aperture: Aperture | None = None, *, mat_version: str = "5", **plan_fields: Any
) -> int:
    """Write the trials that a `sweep` with these arguments would score, point after point; return how many.

    The file holds `field`, `pilots`, `mask`, `history` and `noise_var`, and the `training` sequences. Where
    points differ in aging, `training_set` and `trial_set` tell which sequences go with which trials.
    """
    check_choice("mat_version", mat_version, MAT_VERSIONS)
    files = {name: plan_fields.get(name) for name in ("channels", "covariance")}
    check_destination(output, *(path for path in files.values() if isinstance(path, str | Path)))
    plan = Plan(aperture, **plan_fields)
    if len(plan.max_pilots) > 1:
        raise InputError("a file of trials has one geometry, so --shape and --size cannot be lists here")
    (aperture,) = plan.max_pilots
    count = len(plan.points) * plan.trials
    if count * aperture.ports > MAX_VALUES:
        raise InputError(
            f"{count} trials of {aperture.ports} ports is past the limit of {MAX_VALUES} values in one file"
        )
    slots = 1 + max(1, *plan.axes.get("scan_period", plan.axes.get("age", ())))
    parts, sets, trial_set = [], {}, []
    for point in plan.points:
        source = plan.source(point)
        for indices in batches(0, plan.trials, batch_size(aperture)):
            trials, kept = source.trials(Stream.TEST, indices, point.conditions), indices < plan.trials
            part = {"field": trials.field, **vars(trials.observation), "group": source.groups(indices)}
            parts.append({name: np.asarray(values)[kept] for name, values in part.items()})
        if training_key(source, point) not in sets:
            sets[training_key(source, point)] = source.training_sequences(point.conditions, slots)
        trial_set.append(list(sets).index(training_key(source, point)))
    description = {"format": FORMAT_VERSION, "plan": plan.settings, "axes": plan.varying, "notes": plan.notes}
    description["points"] = [point.values for point in plan.points]
    arrays: dict[str, Any] = jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts) | {
        "trial_set": np.repeat(trial_set, plan.trials),
        "training": np.concatenate(list(sets.values())),
        "training_set": np.repeat(np.arange(len(sets)), [len(each) for each in sets.values()]),
        "shape": np.array(aperture.shape, float),
        "size": np.array(aperture.size),
        "sweep": np.frombuffer(json.dumps(description).encode(), np.uint8),
    }
    write_variables(output, arrays, mat_version)
    return count


def _read_trials(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    stored = read_variables(path)
    try:
        description = json.loads(stored["sweep"].read().astype(np.uint8).tobytes())
        if description["format"] <= FORMAT_VERSION:
            grid = (len(description["points"]), description["plan"]["trials"], *description["plan"]["shape"][0])
            kinds = {"field": np.complex64, "pilots": np.complex64, "mask": bool}
            arrays: dict[str, Any] = {
                name: stored[name].read().reshape(grid).astype(kind) for name, kind in kinds.items()
            }
            return description, arrays | {"group": stored["group"].read().reshape(grid[:2]).astype(int)}
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not a file of trials as 'fas-jax simulate' writes it") from error
    raise InputError(f"{path} has format {description['format']}, and this fas_jax reads up to {FORMAT_VERSION}")


def _own_rows(estimators: Estimators, description: dict[str, Any], **data: Any) -> list[dict[str, Any]]:
    """The library's estimators on the same trials, drawn again from their seed."""
    settings = dict(description["plan"])
    given = {name: settings.pop(name) for name in ("channels", "covariance", "draw_channel")}
    if given["covariance"]:
        del settings["channel"]
    plan = Plan(**settings, **{name: value for name, value in data.items() if name != "model"})
    for name, value in given.items():
        if plan.settings[name] != value:
            raise InputError(f"--estimators needs the same --{name} that the trials were made with, if any")
    return sweep(estimators, **settings, **data).to_dict("records")


def score(
    input: PathLike,
    estimates: str | Mapping[str, PathLike],
    *,
    estimators: Estimators | None = None,
    output: PathLike | None = None,
    variable: str | None = None,
    axes: str | None = None,
    **data: Any,
) -> pd.DataFrame:
    """Score files of estimates against the trials in `input`, with the table and plots of `sweep`.

    Args:
        estimates: files that hold `field`, by label; or text such as "mine=out.mat,other.npz".
        estimators: estimators to run on the same trials, as for `sweep`.
        variable, axes: how to read the files of estimates.
        data: `model`, and the `channels` or `covariance` of the trials, for those estimators.
    """
    if not isinstance(estimates, Mapping):
        estimates = read_labelled("estimates", estimates, lambda path: Path(path).stem)
    if not estimates:
        raise InputError("name at least one file of estimates")
    if twice := set(estimates).intersection(read_makers(estimators) if estimators else ()):
        raise InputError(f"the label {twice.pop()} is both a file and an estimator; name the file, as in mine=out.mat")
    description, trials = _read_trials(input)
    grid = trials["field"].shape
    aperture = Aperture(grid[2:], description["plan"]["size"][0])
    found = {
        label: read_estimates(path, grid[0] * grid[1], aperture.shape, variable, axes)
        for label, path in estimates.items()
    }
    identity = {"command": "score", **description["plan"], "estimators": repr(estimators), "estimates": list(found)}
    with optional_folder(output, identity | {"fields": fingerprint(found)}) as folder:
        rows = []
        for index, values in enumerate(description["points"]):
            link, (field, pilots, mask, groups) = (Link.at(aperture, values), (each[index] for each in trials.values()))
            for label, parts in found.items():
                estimate = Estimate(*jax.tree.map(lambda part, at=index: part.reshape(grid)[at], parts))
                totals = new_totals()
                for indices in batches(0, grid[1], batch_size(aperture)):
                    batch = jax.tree.map(lambda leaf, at=indices % grid[1]: leaf[at], (estimate, field, pilots, mask))
                    add_trials(totals, groups[indices[indices < grid[1]]], trial_terms(link, *batch))
                scores = summarise(totals)
                rows.append({"estimator": label, **values, **scores, **net_rates(scores, values, aperture.ports, True)})
        rows += _own_rows(estimators, description, **data) if estimators else []
        order = {tuple(values.items()): place for place, values in enumerate(description["points"])}
        rows.sort(key=lambda row: order[tuple((name, row[name]) for name in description["points"][0])])
        table = results_table(rows, description["axes"], description["notes"])
        if folder is not None:
            write_report(folder, table)
    return table
