"""The two scores of an answer, and a task's outcomes."""

import difflib

import numpy as np
import pyarrow as pa

from kbench.core.errors import KbenchError
from kbench.core.intervals import Outcomes
from kbench.core.suite import Scores
from kbench.models.client import final_answer
from kbench.suites.mrcr.items import Question
from kbench.suites.mrcr.model import OUTPUTS
from kbench.suites.mrcr.prompts import MARKER_LENGTH

# DeepMind's scores for a model that copies a reply at random: any one, or one of the needles.
ANY_REPLY = 0.01
ANY_NEEDLE = {2: 0.51, 4: 0.27, 8: 0.15}


def strict(answer: str, prediction: str) -> float:
    """How like the answer's text is what follows the marker. 0 unless the prediction starts with it."""
    marker, prediction = marker_of(answer), prediction.strip()
    return _ratio(answer, prediction[len(marker) :]) if prediction.startswith(marker) else 0.0


def lenient(answer: str, prediction: str) -> float:
    """The same from the marker's last occurrence, wherever it stands."""
    _, present, rest = prediction.strip().rpartition(marker_of(answer))
    return _ratio(answer, rest) if present else 0.0


def marker_of(answer: str) -> str:
    return answer.strip()[:MARKER_LENGTH]


def _ratio(answer: str, text: str) -> float:
    # With autojunk on, and in this order: any other distance is another number.
    return difflib.SequenceMatcher(a=answer.strip()[MARKER_LENGTH:].strip(), b=text.strip()).ratio()


def mark(question: Question, outputs: pa.Table) -> pa.Table:
    if not outputs.schema.equals(OUTPUTS) or outputs["index"].to_pylist() != [question.index]:
        raise KbenchError(f"The stored output is not the answer to question {question.index}.")
    [stored] = outputs.to_pylist()
    text = stored["prediction"].decode(errors="surrogatepass")
    text = final_answer(text) if stored["strip_reasoning"] else text
    marks = {
        "index": question.index,
        "marker": marker_of(question.answer),
        "tokens": question.tokens,
        "strict": strict(question.answer, text),
        "lenient": lenient(question.answer, text),
    }
    return pa.Table.from_pylist([marks])


def score(marks: pa.Table) -> Scores:
    columns = marks.sort_by("index").to_pydict()
    groups: dict[str, int] = {}
    clusters = np.array([groups.setdefault(marker, len(groups)) for marker in columns["marker"]])
    outcomes = {name: Outcomes(np.array(columns[name]), clusters) for name in ("strict", "lenient")}
    details = {"questions": len(marks), "mean_tokens": round(sum(columns["tokens"]) / len(marks))}
    return Scores(outcomes, details)
