"""The built-in models: the ceiling, the noise, and answers that were made elsewhere."""

import functools
import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from kbench.core.errors import KbenchError
from kbench.core.files import sha256
from kbench.suites.mrcr.items import Question, table_of
from kbench.suites.mrcr.prompts import Conversation, LastRequest, Parser, parse_last_request

log = logging.getLogger(__name__)


class _Copier(ABC):
    fingerprint = "1"
    parallel = False  # Sending a transcript to a worker takes longer than answering.

    def __init__(self) -> None:
        self._parser = Parser()

    def generate(self, prompts: list[str], max_tokens: int) -> list[str]:
        return [self._answer(*parsed) if parsed else "" for parsed in map(self._parser.parse, prompts)]

    @abstractmethod
    def _answer(self, conversation: Conversation, last: LastRequest) -> str: ...


class Oracle(_Copier):
    """Parses the conversation and copies the right reply: the ceiling, with tools."""

    tools = True

    def _answer(self, conversation: Conversation, last: LastRequest) -> str:
        return conversation.solve(last)


class RandomReply(_Copier):
    """Copies any one reply of the conversation."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.seed = seed

    def _answer(self, conversation: Conversation, last: LastRequest) -> str:
        if not (turns := self._choices(conversation, last)):
            return ""
        # Drawn by marker, so that neither the ordinal nor the order of asking has a say.
        digest = hashlib.sha256(f"{self.seed} {last.marker}".encode(errors="surrogatepass")).digest()
        return last.marker + conversation.reply(turns[int.from_bytes(digest, "big") % len(turns)])

    def _choices(self, conversation: Conversation, last: LastRequest) -> Sequence[int]:
        return range(len(conversation.replies))


class RandomNeedle(RandomReply):
    """Finds the needles, but copies any one of them."""

    def _choices(self, conversation: Conversation, last: LastRequest) -> Sequence[int]:
        return conversation.needles(last)


class Predictions:
    """Answers made elsewhere: a CSV or Parquet file with a `prediction` column, or a folder of them."""

    fingerprint = "1"
    parallel = False
    reproducible = False  # The file is the user's word for what a model said.

    def __init__(self, file: str, tools: bool, strip_reasoning: bool = False) -> None:
        self.path, self.tools, self.strip_reasoning = Path(str(file)), tools, strip_reasoning
        if not self.path.exists():
            raise KbenchError(f"{file}: no such file or folder.")

    def generate(self, prompts: list[str], max_tokens: int) -> list[str]:
        """The prompts are cells as they stand in a file, also in the chat style."""
        keys = ((sha256(prompt.encode()), parse_last_request(prompt)) for prompt in prompts)
        return [
            self._rows[digest if digest in self._rows or not last else last.text] for digest, last in keys
        ]

    def missing(self, questions: Sequence[Question]) -> list[Question]:
        return [q for q in questions if q.sha256 not in self._rows and q.request not in self._rows]

    @functools.cached_property
    def _rows(self) -> dict[str, str]:
        """Each prediction by its prompt's digest or, in a file without prompts, by its last request."""
        folder = self.path.is_dir()
        paths = (
            sorted(p for p in self.path.glob("[!.]*") if p.suffix.lower() in (".csv", ".parquet"))
            if folder
            else [self.path]
        )
        if not paths:
            raise KbenchError(f"{self.path}: holds no CSV or Parquet file.")
        rows: dict[str, str] = {}
        places: dict[str, str] = {}
        for path in paths:
            for row in table_of(path, ["prediction", "queries|view_ops"]):
                cells, place = row.cells, f"{path}: {row.place}"
                prediction = "" if cells["prediction"] is None else cells["prediction"]
                if not isinstance(prediction, str):
                    raise KbenchError(f"{place}: `prediction` should be a string, not {prediction!r:.60}.")
                if "queries" in cells:
                    key = sha256(str(cells["queries"]).encode(errors="surrogatepass"))
                elif last := parse_last_request(str(cells["view_ops"])):
                    key = last.text
                else:
                    raise KbenchError(f"{place}: `view_ops` is not MRCR's last request.")
                if rows.setdefault(key, prediction) != prediction:
                    raise KbenchError(f"{place} answers the same question as {places[key]}, differently.")
                places[key] = place
        if empty := [places[key] for key, prediction in rows.items() if not prediction.strip()]:
            log.warning("%s: the prediction is empty, and scores 0 (%d such rows).", empty[0], len(empty))
        return rows
