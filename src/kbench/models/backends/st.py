"""`st:ID`: any sentence-transformers model, from the Hub or a folder. And EmbeddingGemma, as published."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kbench.core.errors import KbenchError, require
from kbench.models.backends import Backend
from kbench.models.files import Snapshot
from kbench.models.hub import DTYPES, adapter_base, choose_device, loading, resolve_revision, whole_weights
from kbench.models.options import flag, one_of

# Tokens in one forward pass. A CPU slows down once the activations leave its caches.
CPU_TOKENS, GPU_TOKENS = 1024, 16384


class SentenceEmbedder(Backend):
    """A sentence-transformers model. Nothing is loaded before the first text that the cache lacks."""

    unnamed = ("device", "dtype")

    def __init__(
        self,
        model_id: str,
        revision: str | None = None,
        prompt: str | None = None,
        device: str | None = None,
        dtype: str = "float32",
        truncate: bool = False,
    ) -> None:
        if not isinstance(prompt, str | None):
            raise KbenchError(f"prompt: {prompt!r} is not text. Put it in double quotes, as a JSON string.")
        if "/" not in model_id and not Path(model_id).is_dir():  # The library's own short names.
            model_id = f"sentence-transformers/{model_id}"
        super().__init__(model_id)
        self.prompt, self.device = prompt, device
        self.dtype, self.truncate = one_of("dtype", dtype, DTYPES), flag("truncate", truncate)
        self.revision = resolve_revision(model_id, revision)
        self.fingerprint = json.dumps(["1", self.revision, prompt, dtype, truncate])

    @property
    def provenance(self) -> dict[str, Any]:
        return {"revision": self.revision, "dtype": self.dtype, "prompt": self.prompt, "device": self.device}

    def check(self) -> None:
        _ = self._model

    def corrections(self, method: str) -> Iterator[str]:
        if base := adapter_base(self.model_id, self.revision):
            yield "adapter of " + (resolve_revision(base) or Snapshot().content_sha256(Path(base), "model"))

    @functools.cached_property
    def _model(self) -> Any:
        library = require("sentence_transformers", "hf")
        self.device = choose_device(self.device)
        # BERT's pooler is often left out of a checkpoint, and no embedding passes through it.
        with loading(self.model_id), whole_weights(self.model_id, unused=("pooler.",)):
            return library.SentenceTransformer(
                self.model_id, revision=self.revision, device=self.device, model_kwargs={"dtype": self.dtype}
            )

    def embed(self, texts: list[str]) -> np.ndarray:
        model = self._model
        prompt = model.prompts.get(model.default_prompt_name) if self.prompt is None else self.prompt
        lengths = _token_counts(model.tokenizer, [(prompt or "") + text for text in texts])
        limit = model.max_seq_length or max(lengths)
        if not self.truncate:
            check_lengths(self.model_id, texts, lengths, limit)

        def forward(batch: list[str]) -> Any:
            return model.encode(
                batch,
                prompt=self.prompt,
                batch_size=len(batch),
                convert_to_tensor=True,
                show_progress_bar=False,
            )

        return in_even_batches(forward, texts, [min(n, limit) for n in lengths], str(self.device))


def _token_counts(tokenizer: Any, texts: list[str]) -> list[int]:
    if not callable(tokenizer):  # Static embeddings come with a bare `tokenizers.Tokenizer`.
        return [len(encoding) for encoding in tokenizer.encode_batch(texts)]
    tokens = tokenizer(texts, verbose=False, return_attention_mask=False, return_token_type_ids=False)
    return [len(ids) for ids in tokens["input_ids"]]


def check_lengths(name: str, texts: Sequence[str], lengths: Sequence[int], limit: int) -> None:
    longest = int(np.argmax(lengths))
    if lengths[longest] > limit:
        raise KbenchError(
            f"{name} reads {limit:,} tokens, but the text that starts {texts[longest][:40]!r} has "
            f"{lengths[longest]:,}. Shorten the texts, or add -O truncate=true to cut them."
        )


def in_even_batches(
    forward: Callable[[list[str]], Any], texts: Sequence[str], lengths: Sequence[int], device: str
) -> np.ndarray:
    """float32[texts, d], from passes over texts of nearly one length, so that little is padding."""
    batches = list(_batches(lengths, on_cpu=device == "cpu"))
    vectors = np.concatenate([forward([texts[i] for i in b]).float().cpu().numpy() for b in batches])
    return vectors[np.argsort(np.concatenate(batches))]


def _batches(lengths: Sequence[int], on_cpu: bool) -> Iterator[list[int]]:
    # On a CPU a padding token costs what a real one does, and a further pass about as much as 32.
    budget, most_padding = (CPU_TOKENS, 32) if on_cpu else (GPU_TOKENS, GPU_TOKENS)
    batch: list[int] = []
    padding = 0
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        width = lengths[batch[0] if batch else i]
        padding += width - lengths[i]
        if batch and (padding > most_padding or (len(batch) + 1) * width > budget):
            yield batch
            batch, padding = [], 0
        batch.append(i)
    yield batch


# EmbeddingGemma 2 in the profile of the published VennSpace table.
MODEL = "google/embeddinggemma-2"
REVISION = "f9972ac22e696a105c482202646979e33e4b5a1e"
PROMPT = "task: classification | query: "
MAX_TOKENS = 8192


class EmbeddingGemma:
    """google/embeddinggemma-2 as published: classification prompt, mean pooling. Needs the hf extra."""

    unnamed = ("device", "dtype")
    cached = True
    parallel = False
    downloads = True

    def __init__(self, device: str | None = None, dtype: str = "float32", truncate: bool = False) -> None:
        self.dtype = one_of("dtype", dtype, ("float32", "bfloat16"))  # Its activations overflow float16.
        self.device, self.truncate = device, flag("truncate", truncate)
        self.fingerprint = f"1 {MODEL}@{REVISION} {dtype} {PROMPT}"

    @property
    def provenance(self) -> dict[str, Any]:
        return {
            "model": MODEL,
            "revision": REVISION,
            "dtype": self.dtype,
            "prompt": PROMPT,
            "device": self.device,
        }

    @functools.cached_property
    def _loaded(self) -> tuple[Any, Any]:
        # Not through sentence-transformers, which would want torchvision for the unused image tower.
        self.device = choose_device(self.device)
        library = require("transformers", "hf")
        if "embedding_gemma2" not in library.CONFIG_MAPPING:
            raise KbenchError(
                f"transformers {library.__version__} is too old for {MODEL}. Run: pip install -U transformers"
            )
        with loading(MODEL):
            tokenizer = library.AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
            model = library.AutoModel.from_pretrained(
                MODEL, revision=REVISION, vision_config=None, audio_config=None, dtype=self.dtype
            )
        return tokenizer, model.to(self.device).eval().requires_grad_(False)

    def embed(self, texts: list[str]) -> np.ndarray:
        tokenizer, model = self._loaded
        prompted = [PROMPT + text for text in texts]
        lengths = [len(ids) for ids in tokenizer(prompted, verbose=False)["input_ids"]]
        if not self.truncate:
            check_lengths(MODEL, texts, lengths, MAX_TOKENS)

        def forward(batch: list[str]) -> Any:
            tokens = tokenizer(
                batch, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
            ).to(self.device)
            mask = tokens["attention_mask"].unsqueeze(-1)
            return (model(**tokens).last_hidden_state.float() * mask).sum(1) / mask.sum(1)

        return in_even_batches(forward, prompted, [min(n, MAX_TOKENS) for n in lengths], str(self.device))


BACKEND = SentenceEmbedder
