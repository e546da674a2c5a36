"""In-context schema tasks: the filling of a blank under which the rest of the sentence is likeliest."""

from kbench.suites.schema.dataset import SchemaTaskDataset
from kbench.suites.schema.model import LanguageModel

__all__ = ["LanguageModel", "SchemaTaskDataset"]
