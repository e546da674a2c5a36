"""`lm-eval:BACKEND`: a back end of lm-evaluation-harness, kept from truncating."""

import functools
import json
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from kbench.core.errors import KbenchError, choices, require
from kbench.models.backends import LanguageBackend
from kbench.models.hub import choose_device, loading, resolve_revision
from kbench.models.options import defaults
from kbench.models.tokens import Conversation, Encoder, as_conversation

_TRANSFORMERS = ("hf", "hf-auto", "huggingface")


class HarnessModel(LanguageBackend):
    """Options other than the common ones are the back end's own, as in lm-eval's `--model_args`."""

    transport = ("batch_size", "max_batch_size", "num_concurrent", "max_retries", "timeout")
    unnamed = ("device", "dtype", "base_url", "trust_remote_code", "gpu_memory_utilization")
    open_options = True

    def __init__(self, backend: str, /, **options: Any) -> None:
        common = {name: options.pop(name) for name in defaults(LanguageBackend).keys() & options.keys()}
        super().__init__(f"lm-eval:{backend}", **common)
        self.backend, self.options = backend, options
        self.provenance: dict[str, Any] = {}
        if backend in (*_TRANSFORMERS, "vllm"):
            if not isinstance(options.get("pretrained"), str):
                raise KbenchError(f"{self.model_id} needs a model. Add -O pretrained=ID.")
            if revision := resolve_revision(options["pretrained"], options.get("revision")):
                self.provenance["revision"] = options["revision"] = revision
        if backend in _TRANSFORMERS:
            # Left to itself it takes the checkpoint's precision, and sums in it too.
            self.options = {"dtype": "float32", "softmax_dtype": "float32", **options}
        version = next((package.version for package in metadata.distributions(name="lm-eval")), None)
        self.fingerprint = json.dumps(["1", version, self.provenance])

    @property
    def context_length(self) -> int | None:
        """None if the back end has no tokenizer, without which it cannot truncate either."""
        if (
            not callable(getattr(self._lm, "tok_encode", None))
            or getattr(self._lm, "tokenizer", True) is None
        ):
            return None
        # The others keep one position for a token that they must generate.
        return int(self._lm.max_length) - (self.backend not in _TRANSFORMERS)

    def count_tokens(self, text: str) -> int:
        return self._count(self._prompt(text))

    def count_chat(self, conversation: Conversation) -> int:
        return self._count(self._template(conversation))

    def count_pair(self, context: str, continuation: str) -> int:
        if self._encoder:
            return len(self._encoder.row(context, continuation).tokens)
        return self._count(context + continuation)

    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        if self._encoder:
            # Its public method tokenises the two texts joined, where a token can span the join.
            rows = ((tuple(pair), self._encoder.row(*pair)) for pair in pairs)
            split = [(pair, [*row.tokens[: row.start]], [*row.tokens[row.start :]]) for pair, row in rows]
            scores = self._lm._loglikelihood_tokens(split, disable_tqdm=True)
        else:
            scores = self._lm.loglikelihood(_requests("loglikelihood", pairs))
        return [score for score, _ in scores]

    def generate(self, prompts: Sequence[str], max_tokens: int) -> list[str]:
        return self._continue([self._prompt(text) for text in prompts], max_tokens)

    def chat(self, conversations: Sequence[Conversation], max_tokens: int) -> list[str]:
        return self._continue([self._template(messages) for messages in conversations], max_tokens)

    def _continue(self, prompts: Sequence[Any], max_tokens: int) -> list[str]:
        greedy = {"max_gen_toks": max_tokens, "do_sample": False, "temperature": 0.0}
        requests = _requests("generate_until", [(prompt, {**greedy, "until": []}) for prompt in prompts])
        return list(self._lm.generate_until(requests))

    def _count(self, prompt: Any) -> int:
        text = getattr(prompt, "prompt", prompt)  # A chat API's prompt wraps its messages as JSON.
        return len(self._lm.tok_encode(text)) if self.context_length else len(str(text).encode()) // 4

    def _prompt(self, text: str) -> Any:
        chats = "chat" in self.backend or (self._encoder and self._encoder.has_template)
        return self._template(as_conversation(text)) if chats and not self.raw_prompts else text

    def _template(self, conversation: Conversation) -> Any:
        if self._encoder and "chat" not in self.backend:
            return self._encoder.render(conversation)
        return self._lm.apply_chat_template([dict(message) for message in conversation])

    @functools.cached_property
    def _encoder(self) -> Encoder | None:
        """For a causal model with a Hugging Face tokenizer."""
        tokenizer = getattr(self._lm, "tokenizer", None)
        usable = hasattr(tokenizer, "bos_token_id") and hasattr(self._lm, "_loglikelihood_tokens")
        if not usable or getattr(self._lm, "backend", "causal") != "causal":
            return None
        return Encoder(tokenizer, self.options.get("add_bos_token"))

    @functools.cached_property
    def _lm(self) -> Any:
        registry = require("lm_eval.api.registry", "lm-eval")
        require("lm_eval.models", "lm-eval")
        if self.backend not in (known := sorted(registry.model_registry.keys())):
            raise KbenchError(f"lm-eval has no back end {self.backend!r}. {choices(self.backend, known)}")
        options = dict(self.options)
        if self.backend in _TRANSFORMERS:
            options["device"] = choose_device(options.get("device"))
        try:
            with loading(self.model_id):
                return registry.get_model(self.backend)(**options)
        except (ImportError, TypeError, AssertionError) as error:
            raise KbenchError(f"{self.model_id} cannot start: {error}") from None


def _requests(kind: str, arguments: Sequence[tuple[Any, Any]]) -> list[Any]:
    instance = require("lm_eval.api.instance", "lm-eval").Instance
    return [instance(kind, {}, tuple(pair), i) for i, pair in enumerate(arguments)]


BACKEND = HarnessModel
