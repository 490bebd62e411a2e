"""Finished runs, read back from their files with neither torch nor Lightning."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from glob import glob
from pathlib import Path
from typing import Any

import yaml

from lit_linreg.errors import InputError

NEWEST_FORMAT = 1  # of results.json
_NEEDED = ("targets", "terms", "rows", "has_bias", "analytic", "sgd", "baseline", "converged")


@dataclass(frozen=True)
class Run:
    name: str
    results: dict[str, Any]  # as results.json has them
    options: dict[str, Any]  # by flag, such as --model.ridge
    gaps: Callable[[], dict[int, float]]  # by the number of epochs run; read only for a figure
    folder: Path | None = None

    def needs(self, file: Path) -> bool:
        """Whether this is a file of the run's training data, or one of its figures."""
        if not file.exists():
            return False
        patterns = [self.options.get("--data.path"), self.folder and self.folder / "figures"]
        paths = [Path(str(each)).expanduser() for each in patterns if each]
        paths += [Path(found) for each in paths for found in glob(str(each), recursive=True)]  # noqa: PTH207  it is absolute
        # A table may be a folder of files.
        places = [file, *file.resolve().parents]
        return any(path.exists() and path.samefile(place) for path in paths for place in places)

    @property
    def fell_short(self) -> bool:
        return self.results["sgd"] is not None and not self.results["converged"]

    @property
    def fit(self) -> dict[str, Any]:
        """The analytic solution, which has the errors, unless SGD ended somewhere else."""
        fit: dict[str, Any] = self.results["sgd" if self.fell_short else "analytic"]
        return fit


def gather_runs(given: Sequence[Any]) -> list[Run]:
    """From the arguments of `compare`. Each gets a name of its own."""
    whole = given[0] if len(given) == 1 and isinstance(given[0], list | tuple | Mapping) else given
    items = _items(list(whole.values()) if isinstance(whole, Mapping) else whole)
    if isinstance(whole, Mapping):
        if len(items) != len(whole):
            raise InputError("Each heading takes one run, and not a folder of several.")
        return [_run(item, str(name)) for name, item in zip(whole, items, strict=True)]
    folders = [item.resolve() for item in items if isinstance(item, Path)]
    runs: dict[str, Run] = {}
    for place, item in enumerate(items, start=1):
        name = _ending(item.resolve(), folders) if isinstance(item, Path) else f"model {place}"
        name = f"{name} ({place})" if name in runs else name
        runs[name] = _run(item, name)
    return list(runs.values())


def _ending(folder: Path, folders: list[Path]) -> str:
    """As much of the end of its path as tells it from the other folders."""
    others = [other.parts for other in folders if other != folder]
    length = 1
    while any(parts[-length:] == folder.parts[-length:] for parts in others):
        length += 1
    return "/".join(folder.parts[-length:])


def _items(given: Sequence[Any]) -> list[Any]:
    if not given:
        raise InputError("Name the runs to compare.")
    items: list[Any] = []
    for each in given:
        items += _run_folders(each) if isinstance(each, str | os.PathLike) else [each]
    return items


def _run(item: Any, name: str) -> Run:
    """Models and their results are known by what they have, since their classes import torch."""
    if isinstance(item, Path):
        return _read_run(item, name)
    results = getattr(item, "results", item)
    if not hasattr(results, "traces"):
        raise InputError(
            f"{name} ({type(item).__name__}) has no results to compare. Give a run's folder, or a "
            "model fitted by lit_linreg.fit or with AnalyticSolution."
        )
    options = {f"--model.{key}": value for key, value in getattr(item, "hparams", {}).items()}
    if source := getattr(item, "trained_on", {}).get("source"):
        options["--data.path"] = source
    gaps = dict(enumerate(results.traces.gaps.tolist()))
    return Run(name, results.to_dict(), options, gaps=lambda: gaps)


def _run_folders(path: str | os.PathLike[str]) -> list[Path]:
    """The run that `path` is, or is a file of; or else the runs in that folder."""
    given = Path(path).expanduser()
    folder = given.parent if given.is_file() else given
    if (folder / "results.json").is_file():
        return [folder]
    inside = [file.parent for file in given.glob("*/results.json")]
    if not inside:
        why = "it has no results.json" if given.exists() else "there is no such folder"
        raise InputError(f"{path} is not a finished run: {why}.")
    return sorted(inside, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(20), each.name))


def _read_run(folder: Path, name: str) -> Run:
    results = _parsed(folder / "results.json", json.loads)
    if isinstance(results.get("format"), int) and results["format"] > NEWEST_FORMAT:
        raise InputError(f"{folder} is from a newer lit-linreg than this one. Upgrade lit-linreg.")
    if not all(key in results for key in _NEEDED):
        raise InputError(f"{folder / 'results.json'} is not the results of a lit-linreg fit.")
    config = folder / "config.yaml"  # which a run made with a stock Trainer lacks
    options = _flags(_parsed(config, yaml.safe_load)) if config.is_file() else {}
    return Run(name, results, options, gaps=partial(_logged_gaps, folder), folder=folder)


def _parsed(file: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        content = parse(file.read_bytes())
    except (OSError, ValueError, yaml.YAMLError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{file} cannot be read; is it damaged or cut short?")
    return content


def _flags(tree: dict[str, Any], prefix: str = "--") -> dict[str, Any]:
    """A config's values under the flags that set them."""
    flags = {}
    for key, value in tree.items():
        if key == "class_path":
            flags[prefix.removesuffix(".")] = str(value).rpartition(".")[2]
        elif isinstance(value, dict):
            flags |= _flags(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flags[f"{prefix}{key}"] = value
    return flags


def _logged_gaps(folder: Path) -> dict[int, float]:
    # Slow to import, and needed only here.
    from tensorboard.backend.event_processing import event_accumulator  # type: ignore[import-untyped]

    log = event_accumulator.EventAccumulator(
        str(folder), size_guidance={"scalars": 0}, purge_orphaned_data=False
    )
    if "analytic/gap" not in log.Reload().Tags()["scalars"]:
        return {}
    return {event.step + 1: event.value for event in log.Scalars("analytic/gap")}
