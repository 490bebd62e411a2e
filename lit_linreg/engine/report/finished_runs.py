"""Finding and loading the runs to compare, from their folders or from fitted models.

Nothing here imports torch, so that `lit-linreg compare` starts at once.
"""

from __future__ import annotations

import fnmatch
import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from glob import glob
from itertools import chain, product
from pathlib import Path
from typing import Any

import yaml

from lit_linreg.engine.config import TABLE_OPTIONS, flags_of
from lit_linreg.engine.files import copy_file, is_file, is_same_file, list_folder, read_bytes
from lit_linreg.engine.locations import Location, StoreError, is_path, is_url, locate, store_errors
from lit_linreg.engine.report.folder import (
    COEFFICIENTS_PARQUET,
    CONFIG,
    EVENTS,
    REPLACEMENT,
    RESULTS,
)
from lit_linreg.engine.report.results_fields import first_fault
from lit_linreg.engine.report.swap import BACKUP
from lit_linreg.errors import InputError, Note

NEWEST_RESULTS_FORMAT = 2


@dataclass(frozen=True)
class FinishedRun:
    """One run in a comparison, held as plain values.

    Attributes:
        name: The run's heading in the table.
        results: The content of results.json.
        options: The run's options by flag, such as "--model.ridge".
        read_gaps: Returns SGD's gap to the analytic solution by the number of epochs run. It is a
            function because it may have to read a TensorBoard log, which only a figure needs.
        folder: The run's folder, or None for a model in memory.
        in_memory: The `Results` of such a model.
    """

    name: str
    results: dict[str, Any]
    options: dict[str, Any]
    read_gaps: Callable[[], dict[int, float]]
    folder: Location | None = None
    in_memory: Any = None

    @property
    def is_wide(self) -> bool:
        """Whether the run has too many terms for a table to list them all."""
        return "largest_terms" in self.results

    @property
    def term_count(self) -> int:
        """The number of terms in the model."""
        if self.is_wide:
            return sum(self.results["term_counts"].values())
        return len(self.results["terms"])

    @property
    def sgd_failed_to_converge(self) -> bool:
        """Whether SGD was run, and stopped short of the analytic solution."""
        return self.results["sgd"] is not None and not self.results["converged"]

    @property
    def fit(self) -> dict[str, Any]:
        """The coefficients and scores to show.

        They are those of the analytic solution, which has the standard errors. If SGD did not
        converge they are SGD's, because the saved model then predicts differently.
        """
        fit: dict[str, Any] = self.results["sgd" if self.sgd_failed_to_converge else "analytic"]
        return fit

    @property
    def notes(self) -> list[Note]:
        """The notes of the run's own summary."""
        return [Note(each["code"], each["message"]) for each in self.results.get("notes", [])]

    def depends_on(self, file: Location) -> bool:
        """Return whether `file` is part of this run's data, or one of its figures."""
        if not is_file(file):
            return False
        paths = [] if self.folder is None else [self.folder / "figures"]
        for name in TABLE_OPTIONS:
            data = str(self.options.get(f"--data.{name}") or "")
            # A local file needs no look into a store, which may be out of reach.
            if data and is_url(data) == is_url(file):
                given = locate(data).expanduser()
                paths += [given, *_matches(given)]
        file_and_parents = [file, *file.resolve().parents]  # A table may be a folder of files.
        # Unlike Path.exists, os.path.exists is false for a name that is too long for the disk.
        existing = [path for path in paths if is_url(path) or os.path.exists(str(path))]  # noqa: PTH110
        return any(is_same_file(path, each) for path in existing for each in file_and_parents)


def gather_runs(arguments: Sequence[Any]) -> list[FinishedRun]:
    """Load the runs that were passed to `compare`, and give each a distinct name.

    Each argument is a run's folder, a folder of runs, a fitted model or its `Results`. A single
    argument can also be a list of those, or a dict whose keys become the names.

    A wide run keeps only the terms that are among the largest of some wide run, or that a narrow
    run has.
    """
    runs = _load_all(arguments)
    lists = (run.results["largest_terms" if run.is_wide else "terms"] for run in runs)
    terms = list(dict.fromkeys(term for each in lists for term in each))
    return [_with_only(terms, run) if run.is_wide else run for run in runs]


def _with_only(terms: list[str], run: FinishedRun) -> FinishedRun:
    """Return a wide run whose results list these terms, with None as the weight of one it lacks."""
    results = {**run.results, "terms": terms}
    own_keys = list(product(results["targets"], results["largest_terms"]))
    for solver, weights in _weights_by_solver(run, terms).items():
        if any(weights.get(key) is None for key in own_keys):
            raise InputError(f"The coefficients of {run.name} lack terms that its {RESULTS} names.")
        by_target = [[weights.get((each, term)) for term in terms] for each in results["targets"]]
        results[solver] = {**results[solver], "weight": by_target}
    return replace(run, results=results)


def _weights_by_solver(
    run: FinishedRun, terms: list[str]
) -> dict[str, dict[tuple[str, str], float]]:
    """Return each solver's weights by target and term, for at least those `terms` that it has."""
    results = run.results
    solvers = [name for name in ("sgd", "analytic") if results[name] is not None]
    if results["terms"] is not None:
        keys = list(product(results["targets"], results["terms"]))
        weights = {solver: chain(*results[solver]["weight"]) for solver in solvers}
    else:
        # pyarrow is slow to import, and only such a run needs it.
        from lit_linreg.engine.report import coefficient_file

        if run.folder is None:
            table = coefficient_file.select_coefficients(run.in_memory, terms)
        else:
            table = coefficient_file.read_coefficients(run.folder / COEFFICIENTS_PARQUET, terms)
        weights = table.to_pydict()
        keys = list(zip(table["target"].to_pylist(), table["term"].to_pylist(), strict=True))
    return {solver: dict(zip(keys, weights[solver], strict=True)) for solver in solvers}


def _load_all(arguments: Sequence[Any]) -> list[FinishedRun]:
    if len(arguments) == 1 and isinstance(arguments[0], Mapping):
        return _named_runs(arguments[0])
    if len(arguments) == 1 and isinstance(arguments[0], list | tuple):
        arguments = arguments[0]
    sources = _expand_folders(arguments)
    folders = [source.resolve() for source in sources if is_path(source)]
    runs: dict[str, FinishedRun] = {}
    for position, source in enumerate(sources, start=1):
        if is_path(source):
            name = _shortest_distinct_name(source.resolve(), folders)
        else:
            name = f"model {position}"
        if name in runs:
            name = f"{name} ({position})"
        runs[name] = _load(source, name)
    return list(runs.values())


def _named_runs(sources_by_name: Mapping[Any, Any]) -> list[FinishedRun]:
    sources = _expand_folders(list(sources_by_name.values()))
    if len(sources) != len(sources_by_name):
        raise InputError("Each heading takes one run, not a folder of several runs.")
    return [_load(source, str(name)) for name, source in zip(sources_by_name, sources, strict=True)]


def _shortest_distinct_name(folder: Location, folders: list[Location]) -> str:
    """Return the last few parts of a folder's path, enough to tell it from the other folders."""
    others = [other.parts for other in folders if other.parts != folder.parts]
    length = 1
    while any(parts[-length:] == folder.parts[-length:] for parts in others):
        length += 1
    return "/".join(folder.parts[-length:])


def _expand_folders(sources: Sequence[Any]) -> list[Any]:
    """Replace each path with the run folders that it stands for, and keep models as they are."""
    if not sources:
        raise InputError("Name the runs to compare.")
    expanded: list[Any] = []
    for source in sources:
        expanded += _run_folders(source) if is_path(source) else [source]
    return expanded


def _run_folders(path: str | os.PathLike[str]) -> list[Location]:
    """Return the folders of the runs that `path` names, or raise `InputError` if there are none.

    `path` may be a run's folder, a file directly in it, a folder of runs, or a glob of those.
    """
    given = locate(path).expanduser()
    runs = _runs_at(given)
    if not runs:
        matches = sorted(_matches(given), key=_natural_order)
        runs = [run for match in matches for run in _runs_at(match)]
    if not runs:
        exists = given.exists() if isinstance(given, Path) else is_file(given) or list_folder(given)
        reason = "it has no results.json" if exists else "there is no such folder"
        raise InputError(f"{path} is not a finished run: {reason}.")
    return list(dict.fromkeys(runs))


def _runs_at(path: Location) -> list[Location]:
    if is_file(path / RESULTS):
        return [path]
    if is_file(path):
        return [path.parent] if is_file(path.parent / RESULTS) else []
    names = [name.removesuffix("/") for name in list_folder(path) if name.endswith("/")]
    inside = [path / name for name in names if name not in (REPLACEMENT, BACKUP)]
    return sorted((each for each in inside if is_file(each / RESULTS)), key=_natural_order)


def _matches(pattern: Location) -> list[Location]:
    """Return the paths that match a glob. As in a shell, a wildcard skips hidden names."""
    if isinstance(pattern, Path):
        # Path.glob accepts no absolute patterns.
        return [Path(match) for match in glob(str(pattern), recursive=True)]  # noqa: PTH207
    with store_errors(pattern, "list"):
        matches = [pattern.with_segments(name) for name in pattern.fs.glob(pattern.path)]
    return [
        match
        for match in matches
        if all(part in pattern.parts for part in match.parts if part.startswith("."))
    ]


def _natural_order(folder: Location) -> str:
    """Return a sort key that puts version_9 before version_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(folder))


def _load(source: Any, name: str) -> FinishedRun:
    return _from_folder(source, name) if is_path(source) else _from_model(source, name)


def _from_model(model: Any, name: str) -> FinishedRun:
    """Convert a fitted model or its `Results`.

    Both are recognised by their attributes, because importing their classes would import torch.
    """
    results = getattr(model, "results", model)
    if not hasattr(results, "traces"):
        raise InputError(
            f"{name} ({type(model).__name__}) has no results to compare. Give a run's folder, or a "
            "model fitted by lit_linreg.fit or with AnalyticSolution."
        )
    options = {f"--model.{key}": value for key, value in getattr(model, "hparams", {}).items()}
    data_path = getattr(model, "trained_on", {}).get("source")
    if data_path:
        options["--data.path"] = data_path
    if hasattr(model, "record") and "data.cluster" in model.record.options:
        options["--data.cluster"] = model.record.options["data.cluster"]
    gaps = dict(enumerate(results.traces.gaps.tolist()))
    return FinishedRun(
        name, results=results.to_dict(), options=options, read_gaps=lambda: gaps, in_memory=results
    )


def _from_folder(folder: Location, name: str) -> FinishedRun:
    results = _read_mapping(folder / RESULTS, json.loads)
    if isinstance(results.get("format"), int) and results["format"] > NEWEST_RESULTS_FORMAT:
        raise InputError(f"{folder} is from a newer lit-linreg than this one. Upgrade lit-linreg.")
    fault = first_fault(results)
    if fault is not None:
        raise InputError(
            f"{folder / RESULTS} is damaged, or is not the results of a lit-linreg fit: {fault}."
        )
    # A run that was made with the user's own Trainer has no config.yaml.
    config = _read_mapping(folder / CONFIG, yaml.safe_load) if is_file(folder / CONFIG) else {}
    flags = flags_of(_with_bare_class_names(config))
    return FinishedRun(
        name,
        results=results,
        options={f"--{flag}": value for flag, value in flags.items()},
        read_gaps=partial(_read_logged_gaps, folder),
        folder=folder,
    )


def _read_mapping(file: Location, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        content = parse(read_bytes(file))
        # This fails on a YAML value that contains itself, and on text that is not valid Unicode.
        json.dumps(content, ensure_ascii=False, skipkeys=True, default=str).encode()
    except StoreError:
        raise
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{file} cannot be read; is it damaged or incomplete?")
    return content


def _with_bare_class_names(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a config in which a class such as torch.optim.Adam is just Adam."""
    copy = dict(config)
    for key, value in config.items():
        if key == "class_path":
            copy[key] = str(value).rpartition(".")[2]
        elif isinstance(value, dict):
            copy[key] = _with_bare_class_names(value)
    return copy


def _read_logged_gaps(folder: Location) -> dict[int, float]:
    if isinstance(folder, Path):
        return _read_local_gaps(folder)
    with tempfile.TemporaryDirectory() as local:
        for name in fnmatch.filter(list_folder(folder), EVENTS):
            copy_file(folder / name, Path(local, name))
        return _read_local_gaps(Path(local))


def _read_local_gaps(folder: Path) -> dict[int, float]:
    # TensorBoard is slow to import, and only a figure needs it.
    from tensorboard.backend.event_processing import event_accumulator  # type: ignore[import-untyped]

    log = event_accumulator.EventAccumulator(
        str(folder), size_guidance={"scalars": 0}, purge_orphaned_data=False
    )
    log.Reload()
    if "analytic/gap" not in log.Tags()["scalars"]:
        return {}
    # Step 0 is logged when the first epoch has ended.
    return {event.step + 1: event.value for event in log.Scalars("analytic/gap")}
