"""Splits that are already made: the tables of `--data.val_path` and `--data.test_path`.

Such a *given* table is read after the training table, as a table for a fitted model to score is,
so nothing is learned from it. This module checks that the tables are apart, and makes messages say
which table they are about. It also notices a training table that pools such splits.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, combinations, dropwhile, zip_longest
from typing import NamedTuple

from lit_linreg.engine.locations import Location
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.readers.paths import ARRAYS, format_suffix
from lit_linreg.engine.tables.readers.source import TableLocation
from lit_linreg.engine.tables.split import Split, SplitName
from lit_linreg.errors import InputError, Note

_SPLIT_WORDS: dict[SplitName, str] = {"train": "training", "val": "validation", "test": "test"}

# A word of a file's name that stands for a split, such as train, test2 or validationset.
_TRAINING_WORD = re.compile(r"(train|training)(set|data)?\d*")
_HELD_OUT_WORD = re.compile(r"(test|testing|val|valid|validation|dev|eval|holdout)(set|data)?\d*")
_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


def path_flag(split: SplitName) -> str:
    """Return the flag that names the table of a split."""
    return "--data.path" if split == "train" else f"--data.{split}_path"


def check_given_options(
    training: TableLocation, given: Mapping[SplitName, TableLocation], options: Split
) -> None:
    """Refuse the options that contradict a given table. No file is read."""
    fractions = {"val": options.val_fraction, "test": options.test_fraction}
    for split, location in given.items():
        if location.path == "":  # An unset shell variable would stand for the working folder.
            raise InputError(f"{path_flag(split)} is empty. Name a table, or leave the option out.")
        if fractions[split] != 0:
            raise InputError(
                f"{path_flag(split)} gives the {_SPLIT_WORDS[split]} rows, so "
                f"--data.{split}_fraction must be 0 or left out, not {fractions[split]}."
            )
        if training.targets is not None:
            raise _no_targets_error(split)
    if "test" in given and options.is_keyed and not options.holds_out:
        raise InputError(
            f"--data.split {options.order} has nothing to split, because --data.test_path gives "
            "the test rows. Leave it out, or set --data.folds."
        )
    pipes = [location.path for location in (training, *given.values()) if location.is_pipe]
    if len(set(pipes)) < len(pipes):
        raise InputError("Only one of the tables can come from a pipe. Save the others to files.")


def check_given_files(training: TableLocation, given: Mapping[SplitName, TableLocation]) -> None:
    """Refuse a given table that is missing, has no targets, or shares a file with another split.

    One table may serve both to validate and to test, which draws a warning once it is read.
    """
    if not given:
        return
    files: dict[SplitName, set[Location]] = {}
    files["train"] = {file.resolve() for file in training.files()}
    for split, location in given.items():
        with naming_split(split):
            named = location.files()
        if any(format_suffix(file) in ARRAYS for file in named):
            raise _no_targets_error(split)
        files[split] = {file.resolve() for file in named}
    for one, other in combinations(files, 2):
        shared = files[one] & files[other]
        if shared and (one == "train" or files[one] != files[other]):
            raise InputError(
                f"{min(map(str, shared))} is in {path_flag(other)}, but {path_flag(one)} includes "
                "it too. Give each split a file, a folder or a glob that has only its own rows."
            )


@contextmanager
def naming_split(split: SplitName) -> Iterator[None]:
    """Make an `InputError` from the block say that it is about the given table of `split`."""
    try:
        yield
    except InputError as error:
        message = str(error).replace("--data.path", path_flag(split))
        if path_flag(split) not in message:
            message = _about_split(split, message)
        raise InputError(message) from None


def with_given_rows(training: Provenance, given: Mapping[SplitName, Provenance]) -> Provenance:
    """Return the training table's provenance, with the counts and the notes of the given tables."""
    notes = [*training.notes, *_same_rows_notes({"train": training, **given})]
    for split, provenance in given.items():
        notes += notes_about_split(split, provenance.notes)
    return replace(
        training,
        dropped=training.dropped + sum(each.dropped for each in given.values()),
        excluded=training.excluded + sum(each.excluded for each in given.values()),
        notes=notes,
        given=dict(given),
    )


def notes_about_split(split: SplitName, notes: Iterable[Note]) -> list[Note]:
    """Return notes on a given table, each of which starts by saying which split it is about."""
    return [replace(note, message=_about_split(split, note.message)) for note in notes]


def pooled_notes(files: Iterable[str]) -> list[Note]:
    """Return a warning if some of a table's files are named as training rows, and some as held out.

    Only the parts of the paths below the files' common folder count. Apart from the split's word
    and any numbers, one name's words must all be in the other. So train-01.csv goes with test.csv,
    but training_hours.csv does not go with test_scores.csv.
    """
    paths = [re.split(r"[/\\]", file) for file in dict.fromkeys(files)]
    names_by_depth = (dict.fromkeys(names) for names in zip_longest(*paths, fillvalue=""))
    below_common_folder = dropwhile(lambda names: len(names) == 1, names_by_depth)
    names = list(chain.from_iterable(below_common_folder))
    held_out = _split_names(names, _HELD_OUT_WORD)
    for one in _split_names(names, _TRAINING_WORD):
        for other in held_out:
            if one.name != other.name and one.goes_with(other):
                message = (
                    f"The model may train on rows that were set aside: {one.name} and {other.name} "
                    "look like ready-made splits, but they are read as one table. Give --data.path "
                    "only the training rows, and give the others to --data.test_path or "
                    "--data.val_path."
                )
                return [Note("splits_pooled", message)]
    return []


class _SplitName(NamedTuple):
    """The name of a file or a folder that has a split's word in it, and its other words."""

    name: str
    other_words: frozenset[str]

    def goes_with(self, other: "_SplitName") -> bool:
        """Return whether one name's other words are all among those of the other name."""
        return self.other_words <= other.other_words or other.other_words <= self.other_words


def _split_names(names: list[str], split_word: re.Pattern[str]) -> list[_SplitName]:
    """Return the names that have this word, keeping one of those that differ only in numbers."""
    by_words: dict[frozenset[str], str] = {}
    for name in names:
        words = [word.lower() for word in _WORD_BOUNDARY.split(name)]
        others = [word for word in words if not split_word.fullmatch(word)]
        if len(others) < len(words):
            suffixes = name.lower().split(".")[1:]
            plain = frozenset(word for word in others if word.isalpha() and word not in suffixes)
            by_words.setdefault(plain, name)
    return [_SplitName(name, other_words=words) for words, name in by_words.items()]


def _same_rows_notes(tables: Mapping[SplitName, Provenance]) -> list[Note]:
    """Return a warning for each two splits whose tables hold the same values, as copies do."""
    notes = []
    for one, other in combinations(tables, 2):
        if tables[one].checksum == tables[other].checksum:
            message = (
                f"The {_SPLIT_WORDS[other]} rows ({path_flag(other)}) are the same as the "
                f"{_SPLIT_WORDS[one]} rows, so their scores may be too optimistic."
            )
            notes.append(Note("splits_overlap", message))
    return notes


def _about_split(split: SplitName, message: str) -> str:
    return f"In the {_SPLIT_WORDS[split]} rows ({path_flag(split)}): {message}"


def _no_targets_error(split: SplitName) -> InputError:
    return InputError(
        f"{path_flag(split)} cannot be used with .npy or .npz features, whose targets are in "
        "another file. Save the features and the targets in one Parquet file for each split, or "
        "score those rows after the fit, with lit-linreg test."
    )
