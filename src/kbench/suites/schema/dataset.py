"""Schema items as a torch data set, in the layout of MosaicML Composer's schema task."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kbench.core.errors import KbenchError, require
from kbench.models.options import whole
from kbench.models.tokens import Encoder
from kbench.suites.schema.items import (
    MAX_SHOTS,
    OPTIONS_KEY,
    Style,
    draw_shots,
    parse_item,
    questions,
    read_items,
)


class SchemaTaskDataset:
    """An element is one item, tokenised. With the same settings, the prompts are those of `kbench run`.

    `destination_path` is accepted and unused, since only local files are read.
    """

    def __init__(
        self,
        dataset_uri: str | os.PathLike[str],
        tokenizer: Any,
        max_seq_len: int,
        pad_tok_id: int,
        num_fewshot: int = 0,
        fewshot_random_seed: int = 1234,
        prompt_string: str = "",
        example_delimiter: str = "\n",
        continuation_delimiter: str = " ",
        choices_key: str = OPTIONS_KEY,
        destination_path: str | os.PathLike[str] | None = None,
    ) -> None:
        self.tokenizer, self.choices_key = tokenizer, choices_key
        self.max_seq_len = whole("max_seq_len", max_seq_len)
        self.pad_tok_id = whole("pad_tok_id", pad_tok_id, 0)
        self._encoder = Encoder(tokenizer)
        self._style = Style(prompt_string, example_delimiter, continuation_delimiter)
        items = read_items(path := Path(dataset_uri), choices_key)
        shots = whole("num_fewshot", num_fewshot, 0, MAX_SHOTS)
        self._questions = questions(items, draw_shots(items, shots, fewshot_random_seed, path))
        self.num_choices = max(len(item.options) for item in items)
        for index in range(len(self)):  # Refused now, and not half-way through an evaluation.
            try:
                self[index]
            except KbenchError as error:
                raise KbenchError(f"{path}: item {index + 1}: {error}") from None

    def __len__(self) -> int:
        return len(self._questions)

    def __getitem__(self, index: int) -> dict[str, Any]:
        question = self._questions[index]
        contexts, endings = zip(*question.pairs(self._style), strict=True)
        return self._tokenized(contexts, endings[0], question.item.gold)

    def construct_context(
        self, example: Mapping[str, Any], preceding_text: str = "", add_answer: bool = False
    ) -> str:
        """The example as a shot. That always ends in its continuation, whatever `add_answer` is."""
        lead = self._style.example_delimiter if preceding_text else ""
        return lead + self._style.shot(parse_item(dict(example), self.choices_key))

    def tokenize_example(
        self, prompt_and_fewshot: str, context_options: Sequence[str], example: Mapping[str, Any]
    ) -> dict[str, Any]:
        """A row for each option, which follows `prompt_and_fewshot` with nothing between them."""
        item = parse_item({**example, self.choices_key: list(context_options)}, self.choices_key)
        contexts = [prompt_and_fewshot + option for option in item.options]
        return self._tokenized(contexts, self._style.continuation(item), item.gold)

    def collate_fn(self, data: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        torch = require("torch", "hf")
        input_ids = torch.stack([row for item in data for row in item[self.choices_key]])
        indices = [positions for item in data for positions in item["continuation_indices"]]
        ends = torch.tensor([len(item[self.choices_key]) for item in data]).cumsum(0).tolist()
        # By length and not by value, since the padding token may also stand in the text.
        last = torch.stack([positions[-1] for positions in indices])
        return {
            "input_ids": input_ids,
            "labels": input_ids.clone(),
            "attention_mask": torch.arange(self.max_seq_len) <= last[:, None],
            "continuation_indices": indices,
            "mode": "icl_task",
            "gold_indices": [item["gold"] for item in data],
            "choice_groupings": list(zip([0, *ends[:-1]], ends, strict=True)),
        }

    def get_effective_batch_size(self, batch_size: int) -> int:
        """The items in a batch of at most `batch_size` rows, and at least one."""
        return max(1, whole("batch_size", batch_size) // self.num_choices)

    def dataloader(self, batch_size: int, **options: Any) -> Any:
        """A torch `DataLoader` whose `batch_size` counts rows. It is given the other options."""
        size = self.get_effective_batch_size(batch_size)
        loader = require("torch.utils.data", "hf").DataLoader
        return loader(self, batch_size=size, collate_fn=self.collate_fn, **options)

    def _tokenized(self, contexts: Sequence[str], continuation: str, gold: int) -> dict[str, Any]:
        torch = require("torch", "hf")
        rows = [self._encoder.row(context, continuation) for context in contexts]
        if (longest := max(len(row.tokens) for row in rows)) > self.max_seq_len:
            raise KbenchError(
                f"a row has {longest:,} tokens, and max_seq_len is {self.max_seq_len:,}. "
                "kbench never truncates: raise max_seq_len, or use fewer shots."
            )
        padded = torch.full((len(rows), self.max_seq_len), self.pad_tok_id)
        for target, row in zip(padded, rows, strict=True):
            target[: len(row.tokens)] = torch.tensor(row.tokens)
        return {
            self.choices_key: list(padded),
            "answer": [torch.tensor(row.tokens[row.start :]) for row in rows],
            "continuation_indices": [torch.arange(row.start, len(row.tokens)) for row in rows],
            "gold": gold,
        }
