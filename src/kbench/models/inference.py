"""Log-likelihoods and greedy generation from a causal model in transformers, reading each prefix once.

For scoring, rows that begin alike become one tree, which the model reads as a single sequence: a mask lets
each token see its own ancestors alone, and its position is its depth. Generation keeps the last prompt's
keys and values, for the next prompt that begins alike.
"""

import functools
import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from kbench.models.tokens import Row, Tree, shared_length, trees

log = logging.getLogger(__name__)
MAX_NODES = 8192  # The mask grows with the square of this.
# Past any of these a model attends or counts positions differently, which a tree's mask would override.
_WINDOWS = (
    "max_position_embeddings",
    "original_max_position_embeddings",
    "sliding_window",
    "window_size",
    "attention_chunk_size",
    "index_topk",
)


class Scorer:
    def __init__(self, model: transformers.PreTrainedModel, batch_tokens: int, share: bool) -> None:
        self.model, self.batch_tokens, self.share = model, batch_tokens, share
        self.takes = inspect.signature(model.forward).parameters
        config = model.config.get_text_config()
        stated = {**config.to_dict(), **(getattr(config, "rope_parameters", None) or {})}
        windows = (stated.get(name, getattr(config, name, None)) for name in _WINDOWS)
        self.reach = min([MAX_NODES, *(size for size in windows if isinstance(size, int) and size > 0)])

    @torch.inference_mode()
    def __call__(self, rows: Sequence[Row]) -> np.ndarray:
        """float64[rows]: the summed log-probability of each row's scored tokens."""
        scores = np.full(len(rows), np.nan)
        short = [i for i, row in enumerate(rows) if len(row.tokens) <= self.reach and self.shares]
        for tree in trees([rows[i] for i in short], self.batch_tokens, self.reach):
            held = [short[i] for i in tree.paths]
            scores[held] = self._score_tree(tree, [rows[i] for i in held])
        rest = sorted(set(range(len(rows))) - set(short), key=lambda i: -len(rows[i].tokens))
        while rest:
            length = len(rows[rest[0]].tokens)
            # Padding would carry a short row past a window, where some models change their positions.
            count = max(1, self.batch_tokens // length) if length <= self.reach else 1
            batch, rest = rest[:count], rest[count:]
            scores[batch] = self._score_plain([rows[i] for i in batch])
        return scores

    @functools.cached_property
    def shares(self) -> bool:
        """Whether the model reads a tree rightly. Recurrent layers and ALiBi do not, so it is tried."""
        if not self.share:
            return False
        if not (shares := "position_ids" in self.takes and self._passes_trial()):
            log.info("This model cannot share prefixes, so each prompt is read on its own.")
        return shares

    @torch.inference_mode()
    def _passes_trial(self) -> bool:
        size = self.model.get_input_embeddings().num_embeddings
        words = [(37 * i + 11) % size for i in range(40)]
        rows = [Row((*words[:4], 1, *words[4:32]), 4), Row((*words[:4], 2, *words[32:]), 4)]
        [tree] = trees(rows, MAX_NODES, MAX_NODES)
        try:
            got = self._read_tree(tree, tree.paths[1])
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError, NotImplementedError):
            return False
        expected = self._read([rows[1].tokens[:-1]], range(len(got)))[0]
        error = (got.float().log_softmax(-1) - expected.float().log_softmax(-1)).abs().mean()
        return bool(error <= max(1e-4, 8 * torch.finfo(self.model.dtype).eps))

    def _score_tree(self, tree: Tree, rows: Sequence[Row]) -> list[float]:
        paths = [path[row.start - 1 :] for path, row in zip(tree.paths.values(), rows, strict=True)]
        kept, places = np.unique(np.concatenate(paths), return_inverse=True)
        return _sums(self._read_tree(tree, kept.tolist()), places.tolist(), rows)

    def _score_plain(self, rows: Sequence[Row]) -> list[float]:
        # Padding on the right needs no mask: in a causal model nothing looks at it.
        width = max(len(row.tokens) for row in rows) - 1
        padded = [row.tokens[:-1] + (0,) * (width + 1 - len(row.tokens)) for row in rows]
        first = min(row.start for row in rows) - 1
        places = [
            i * (width - first) + position - first
            for i, row in enumerate(rows)
            for position in range(row.start - 1, len(row.tokens) - 1)
        ]
        return _sums(self._read(padded, range(first, width)).flatten(0, 1), places, rows)

    def _read_tree(self, tree: Tree, kept: Sequence[int]) -> torch.Tensor:
        hidden = torch.from_numpy(~tree.visible()).to(self.model.device)
        mask = torch.zeros_like(hidden, dtype=self.model.dtype)
        mask.masked_fill_(hidden, torch.finfo(mask.dtype).min)
        positions = self._tensor([tree.positions])
        return self._read([tree.tokens], kept, attention_mask=mask[None, None], position_ids=positions)[0]

    def _read(self, tokens: Sequence[Sequence[int]], kept: Sequence[int], **inputs: Any) -> torch.Tensor:
        """Logits [sequences, kept, vocabulary]. The output layer skips the other positions if it can."""
        inputs |= {"input_ids": self._tensor(tokens), "use_cache": False}
        if "logits_to_keep" in self.takes:
            logits: torch.Tensor = self.model(**inputs, logits_to_keep=self._tensor(kept)).logits
        else:
            logits = self.model(**inputs).logits[:, self._tensor(kept)]
        return logits

    def _tensor(self, values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.model.device)


def _sums(logits: torch.Tensor, places: Sequence[int], rows: Sequence[Row]) -> list[float]:
    """Each row's total, where logits[places[i]] predicts the i-th scored token. Never in half precision."""
    targets = [token for row in rows for token in row.tokens[row.start :]]
    each = logits.log_softmax(-1, dtype=torch.float32)[places, targets].cpu().double()
    return [float(part.sum()) for part in torch.split(each, [len(row.tokens) - row.start for row in rows])]


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    ended: bool  # By the model, and not by the budget.
    reused: int  # Tokens of the prompt that were not read again.


class Generator:
    def __init__(
        self, model: transformers.PreTrainedModel, tokenizer: Any, batch_tokens: int, share: bool
    ) -> None:
        self.model, self.tokenizer, self.batch_tokens = model, tokenizer, batch_tokens
        self.share = share and _can_rewind(model)
        self.held: Sequence[int] = ()  # The tokens that the cache begins with.
        self.cache: Any = None
        stated = model.generation_config.eos_token_id
        self.ends = {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id} - {None}
        # A checkpoint's own sampling settings and repetition penalty would otherwise apply.
        model.generation_config = transformers.GenerationConfig(
            do_sample=False, eos_token_id=sorted(self.ends) or None, pad_token_id=min(self.ends, default=0)
        )

    @torch.inference_mode()
    def __call__(self, prompt: Sequence[int], max_tokens: int) -> Reply:
        tokens = torch.tensor([prompt], device=self.model.device)
        reused = shared_length(self.held, prompt[:-1])
        state = self._read_ahead(tokens, reused) if self.share else {}
        whole = self.model.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=max_tokens, **state
        )
        self.held = prompt if self.share else ()
        new = whole[0, len(prompt) :].tolist()
        ended = new[-1] in self.ends
        return Reply(self._text(prompt, new[:-1] if ended else new), len(new), ended, reused)

    def _text(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """Special tokens are kept, since some tokenizers count `</think>` among them."""

        def decode(tokens: Sequence[int]) -> str:
            return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

        # Decoded alone, the answer would lose its leading space to a SentencePiece tokenizer.
        before, whole = decode(prompt[-4:]), decode([*prompt[-4:], *new])
        return whole[len(before) :] if whole.startswith(before) else decode(new)

    def _read_ahead(self, tokens: torch.Tensor, done: int) -> dict[str, Any]:
        """Bring the cache to within one piece of the prompt's end. Pieces bound the memory of attention."""
        self.held = ()  # Until it is whole again, in case of an interruption.
        if done:
            self.cache.crop(done - self.cache.get_seq_length())
        else:
            # Without a config every layer keeps all its tokens, so one with a sliding window can rewind too.
            self.cache = transformers.DynamicCache()
        # transformers renamed this argument during version 5.
        name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        for end in range(done + self.batch_tokens, tokens.shape[1], self.batch_tokens):
            piece = tokens[:, end - self.batch_tokens : end]
            self.model(input_ids=piece, use_cache=True, logits_to_keep=1, **{name: self.cache})
        return {name: self.cache}


def _can_rewind(model: transformers.PreTrainedModel) -> bool:
    """Recurrent state cannot be cut back, and some rotary schemes depend on the whole prompt's length."""
    config = model.config.get_text_config()
    takes = inspect.signature(model.forward).parameters
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    layers = set(getattr(config, "layer_types", None) or ())
    return (
        "logits_to_keep" in takes
        and ("cache" in takes or "past_key_values" in takes)
        and not getattr(model, "_is_stateful", False)
        and layers <= {"full_attention", "sliding_attention"}
        and rope not in ("dynamic", "longrope")
    )
