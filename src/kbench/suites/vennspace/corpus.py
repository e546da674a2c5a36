"""A task's corpus: two splits' rows from their files, less dropped labels and duplicates."""

import functools
import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kbench.core.documents import read_json
from kbench.core.errors import KbenchError, choices
from kbench.core.tables import FORMATS, TableFile, checked_text

SPLITS = ("train", "test")
MAX_LABELS = 2000
MAX_ROWS = 500_000
MAX_FILE_BYTES = 2**30
_WHOLE = re.compile(r"(-?\d+)\.0+")


@dataclass(frozen=True, eq=False)
class Split:
    """The rows that are kept, in file order. `rows` and `labels` are int32[kept]."""

    rows: np.ndarray
    labels: np.ndarray
    texts: Sequence[str]
    keys: Sequence[str]

    def places(self, rows: np.ndarray) -> np.ndarray:
        """Where these row numbers stand among the kept rows."""
        return np.searchsorted(self.rows, rows)

    def labels_of(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.labels[self.places(rows)])


@dataclass(frozen=True, eq=False)
class Corpus:
    train: Split
    test: Split
    names: Mapping[int, str]  # The labels that have rows, by rising number.
    duplicates: int
    out_of_scope: int

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "test": self.test}

    @property
    def counts(self) -> dict[str, int]:
        kept = {name: len(split.rows) for name, split in self.splits.items()}
        return {**kept, "duplicates": self.duplicates, "out_of_scope": self.out_of_scope}

    @functools.cached_property
    def sha256(self) -> str:
        parts = [[s.rows.tolist(), s.labels.tolist(), s.texts] for s in self.splits.values()]
        return hashlib.sha256(json.dumps([list(self.names.items()), *parts]).encode()).hexdigest()


def text_key(text: str) -> str:
    return hashlib.sha256(" ".join(text.casefold().split()).encode()).hexdigest()


def read_rows(path: Path, kind: str | None, split: str, columns: Sequence[str]) -> list[tuple[str, str]]:
    """Each row's text, as it stands, and label. `columns` names those two. Empty rows are not rows."""
    if not kind and path.suffix.lower() not in FORMATS:
        raise KbenchError(f'{path}: its name ends in none of {", ".join(FORMATS)}. Give the task a "format".')
    hint = 'The task\'s "text_column" and "label_column" set them.'
    table = TableFile(path, columns, (), MAX_ROWS, MAX_FILE_BYTES, kind, hint)
    rows = []
    for place, cells in (
        _clinc(path, split) if kind == "clinc" else ((r.place, r.cells.values()) for r in table)
    ):
        text, label = cells
        try:
            if not (_blank(text) and _blank(label)):
                rows.append((checked_text(text, "the text"), _label(label)))
        except KbenchError as error:
            raise KbenchError(f"{path}: {place}: {error}") from None
    if not rows:
        raise KbenchError(f"{path}: there are no rows.")
    return rows


def _clinc(path: Path, split: str) -> list[tuple[str, Iterable[object]]]:
    document = read_json(path)
    try:
        pairs = document[split] + document.get(f"oos_{split}", [])
        return [(f"{split} row {row}", (text, label)) for row, (text, label) in enumerate(pairs)]
    except (ValueError, TypeError, KeyError):
        raise KbenchError(
            f'{path}: not CLINC\'s format, a JSON object whose "{split}" lists [text, label].'
        ) from None


def _blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _label(cell: object) -> str:
    if not isinstance(cell, str | int | float | None) or (isinstance(cell, float) and not cell.is_integer()):
        raise KbenchError(f"the label {cell!r:.60} is not a string or a whole number.")
    label = checked_text("" if cell is None else str(cell).strip(), "the label")
    # pandas and spreadsheets may write the label 3 as 3.0.
    return whole[1] if (whole := _WHOLE.fullmatch(label)) else label


def build(
    rows: Mapping[str, Sequence[tuple[str, str]]], order: Sequence[str] | None, dropped: Collection[str]
) -> Corpus:
    """`rows` has each split's (text, label) pairs, and `order` numbers the labels."""
    present = {label for split in SPLITS for _, label in rows[split]}
    if unknown := sorted(set(dropped) - present):
        raise KbenchError(
            f"drop_labels: no row has the label {unknown[0]!r}. {choices(unknown[0], sorted(present))}"
        )
    numbers = _numbers(present - set(dropped), order)
    seen: set[str] = set()
    splits, out_of_scope = [], 0
    for split in SPLITS:
        kept, labels, texts, keys = [], [], [], []
        for row, (text, label) in enumerate(rows[split]):
            if label not in numbers:
                out_of_scope += 1
            elif (key := text_key(text)) not in seen:
                seen.add(key)
                kept.append(row)
                labels.append(numbers[label])
                texts.append(text)
                keys.append(key)
        splits.append(Split(np.array(kept, np.int32), np.array(labels, np.int32), texts, keys))
    duplicates = sum(len(rows[split]) for split in SPLITS) - out_of_scope - len(seen)
    return Corpus(splits[0], splits[1], {n: label for label, n in numbers.items()}, duplicates, out_of_scope)


def _numbers(labels: set[str], order: Sequence[str] | None) -> dict[str, int]:
    if len(labels) > MAX_LABELS:
        raise KbenchError(f"{len(labels):,} labels are past the limit of {MAX_LABELS:,}. Check label_column.")
    if order is None:
        spellings = Counter(label.casefold() for label in labels)
        order = sorted(labels, key=lambda label: (label.casefold(), label))
        if twins := [label for label in order if spellings[label.casefold()] > 1]:
            raise KbenchError(
                f"the labels {twins[0]!r} and {twins[1]!r} differ only in case. Spell them alike or, if they "
                'are two, list all labels in the task\'s "labels".'
            )
        with suppress(ValueError):  # Where all labels are numbers, 2 comes before 10.
            order = sorted(order, key=float)
    if unlisted := sorted(labels - set(order)):
        raise KbenchError(
            f'the label {unlisted[0]!r} is not in the task\'s "labels". Add it, or remove that list.'
        )
    return {label: number for number, label in enumerate(order) if label in labels}
