"""`openai:ID`: a model behind the OpenAI API, or any server that speaks it."""

import functools
import json
import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

from kbench.core.errors import KbenchError, require
from kbench.core.redaction import HIDDEN, redacted
from kbench.models.backends import LanguageBackend
from kbench.models.hub import resolve_revision
from kbench.models.options import number, optional_whole, whole
from kbench.models.tokens import Conversation, Encoder, Row, as_conversation, load_encoder

log = logging.getLogger(__name__)
T = TypeVar("T")
OPENAI_URL = "https://api.openai.com/v1"
KEY_VARIABLE = "OPENAI_API_KEY"
_RESUME = "The answers so far are kept, and the same command resumes."
CANNOT_SCORE = (
    "This server cannot score text: it does not return the prompt's log-probabilities when asked to echo. "
    "Use one that does, such as vLLM, or hf:ID."
)
_FLOOR = -9999.0  # What stands for minus infinity, which JSON lacks.
_OWN_FIELDS = ("model", "messages", "prompt", "input", "stream", "max_tokens", "max_completion_tokens")


class OpenAIModel(LanguageBackend):
    """A served model. No request is made before the first answer that the cache lacks."""

    transport = ("concurrency", "retries", "timeout", "batch_size", "key_variable")
    unnamed = ("base_url", "tokenizer", "context_length")

    def __init__(
        self,
        model_id: str,
        *,
        base_url: str | None = None,
        key_variable: str = KEY_VARIABLE,
        revision: str | None = None,
        temperature: float | None = 0,
        extra_body: Mapping[str, Any] | None = None,
        tokenizer: str | None = None,
        context_length: int | None = None,
        concurrency: int = 8,
        retries: int = 5,
        timeout: float = 600,
        batch_size: int = 128,
        **common: Any,
    ) -> None:
        super().__init__(model_id, **common)
        self.context_length = optional_whole("context_length", context_length)
        self.concurrency = whole("concurrency", concurrency, 1, 1000)
        self._batch_size = whole("batch_size", batch_size, 1, 2048)
        self._sampling = {} if temperature is None else {"temperature": number("temperature", temperature, 0)}
        if not isinstance(extra_body, dict | None) or set(extra_body or ()) & set(_OWN_FIELDS):
            raise KbenchError(f"extra_body must be a JSON object with none of {', '.join(_OWN_FIELDS)}.")
        self._extra = extra_body or {}
        self._server = Server(
            base_url, key_variable, whole("retries", retries, 0, 1000), number("timeout", timeout, 0.001)
        )
        self._tokenizer = tokenizer and (str(tokenizer), resolve_revision(str(tokenizer)))
        self._budget_field = "max_tokens"
        self._warned = False
        self.usage = self._server.usage
        self.provenance = {"base_url": self._server.name}
        # The address may come from the environment, where the options do not show it.
        self.fingerprint = json.dumps(
            ["1", self._server.name, revision, self._tokenizer and self._tokenizer[1]]
        )

    def count_tokens(self, text: str) -> int:
        """Exact with a `tokenizer`, and otherwise a token for every four bytes."""
        if not self.raw_prompts:
            return self.count_chat(as_conversation(text))
        return len(self._encoder.context(text)) if self._encoder else _estimate(text)

    def count_chat(self, conversation: Conversation) -> int:
        if self._encoder and self._encoder.has_template:
            return len(self._encoder.chat(conversation))
        text = "\n".join(message["content"] for message in conversation)
        return len(self._encoder.context(text)) if self._encoder else _estimate(text)

    def count_pair(self, context: str, continuation: str) -> int:
        """One more than the pair, since a server must generate a token."""
        if self._encoder:
            return len(self._encoder.row(context, continuation).tokens) + 1
        return _estimate(context + continuation) + 1

    def request_size(self, method: str) -> int:
        _ = self._encoder  # Loaded before the threads start.
        return self._batch_size if method == "embed" else 1

    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        return [self._score(pair) for pair in pairs]

    def generate(self, prompts: Sequence[str], max_tokens: int) -> list[str]:
        return [self._generate(max_tokens, prompt) for prompt in prompts]

    def chat(self, conversations: Sequence[Conversation], max_tokens: int) -> list[str]:
        return [self._chat(max_tokens, conversation) for conversation in conversations]

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        body = {"input": list(texts), "encoding_format": "float"}
        return self._post("/embeddings", body, texts, functools.partial(vectors, count=len(texts)))

    @functools.cached_property
    def _encoder(self) -> Encoder | None:
        return load_encoder(*self._tokenizer) if self._tokenizer else None

    def _post(self, path: str, body: Mapping[str, Any], texts: Sequence[str], read: Callable[[Any], T]) -> T:
        def checked(reply: Any) -> T:
            if not self.context_length:
                check_read_whole(reply, texts)
            return read(reply)

        return self._server.post(path, {"model": self.model_id, **body, **self._extra}, checked)

    def _score(self, pair: tuple[str, str]) -> float:
        prompt: str | list[int]
        if self._encoder:
            row = self._encoder.row(*pair)
            prompt, read = list(row.tokens), functools.partial(score_of_row, row=row)
        else:
            prompt, read = (
                "".join(pair),
                functools.partial(score_of_text, continuation=pair[1]),
            )
        body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        try:
            return self._post("/completions", body, pair, read)
        except BadRequest as error:
            if "echo" in str(error):
                raise KbenchError(f"{CANNOT_SCORE} {error}") from None
            raise

    def _generate(self, max_tokens: int, prompt: str) -> str:
        if self.raw_prompts:
            return self._answer(
                "/completions", {"prompt": prompt, "max_tokens": max_tokens}, [prompt], max_tokens
            )
        return self._chat(max_tokens, as_conversation(prompt))

    def _chat(self, max_tokens: int, conversation: Conversation) -> str:
        body = {"messages": [dict(message) for message in conversation], self._budget_field: max_tokens}
        try:
            return self._answer("/chat/completions", body, [m["content"] for m in conversation], max_tokens)
        except BadRequest as error:
            # OpenAI's reasoning models refuse the field that other servers need, and name their own.
            if "max_tokens" not in body or "max_completion_tokens" not in str(error):
                raise
            self._budget_field = "max_completion_tokens"
            return self._chat(max_tokens, conversation)

    def _answer(self, path: str, body: Mapping[str, Any], texts: Sequence[str], max_tokens: int) -> str:
        read = functools.partial(read_answer, max_tokens=max_tokens)
        answer = self._post(path, {**body, **self._sampling}, texts, read)
        self._server.count(
            length_limited=answer.length_limited, refused=answer.refused, empty=not answer.text
        )
        if not answer.text and not self._warned:
            self._warned = True
            cure = " A reasoning model needs a larger -O max_tokens=N." if answer.length_limited else ""
            log.warning(
                "%s gave an empty answer. Such answers are scored, and counted in usage.%s",
                self.model_id,
                cure,
            )
        return answer.text


def _estimate(text: str) -> int:
    return -(-len(text.encode(errors="replace")) // 4)


class BadRequest(KbenchError):
    """The server found fault with a request, so sending it again cannot help."""


class Server:
    """The connection: the key, retries, errors in plain words, and usage."""

    def __init__(self, base_url: Any, key_variable: Any, retries: int, timeout: float) -> None:
        self.url = str(base_url or os.environ.get("OPENAI_BASE_URL") or OPENAI_URL).rstrip("/")
        self.name: str = redacted(self.url)
        if not _is_address(self.url):
            raise KbenchError(f"base_url: {self.name!r} is not an address like http://localhost:8000/v1.")
        if not (isinstance(key_variable, str) and key_variable.isidentifier() and len(key_variable) < 40):
            raise KbenchError("key_variable takes the name of an environment variable, not the key itself.")
        self.key_variable, self.retries, self.timeout = key_variable, retries, timeout
        self.usage: Counter[str] = Counter()
        self._lock = threading.Lock()

    def count(self, **amounts: int) -> None:
        with self._lock:
            self.usage.update({name: amount for name, amount in amounts.items() if amount})

    def post(self, path: str, body: Mapping[str, Any], read: Callable[[Any], T]) -> T:
        """What `read` makes of the reply's JSON. The SDK retries, and waits as Retry-After says."""
        openai = require("openai", "api")
        with self._lock:
            client = self._client
        where = self.name + path
        try:
            reply = client.post(path, body=body, cast_to=object)
        except openai.APIStatusError as error:
            said = f"{where} answered {error.status_code}: {self._quote(error.body or error.message)}"
            if error.status_code in (401, 403):
                raise KbenchError(f"{said} Check the key in ${self.key_variable}.") from None
            if error.status_code == 404:
                raise KbenchError(f"{said} Check the model's name, and that base_url ends in /v1.") from None
            if error.status_code in (400, 422):
                raise BadRequest(said) from None
            raise KbenchError(f"{said} {_RESUME}") from None
        except openai.APITimeoutError:
            raise KbenchError(
                f"{where} timed out. Allow it more with -O timeout=SECONDS. {_RESUME}"
            ) from None
        except openai.APIConnectionError as error:
            raise KbenchError(f"{where}: no whole reply: {self._quote(error.__cause__)} {_RESUME}") from None
        except ValueError:
            raise KbenchError(f"{where} sent JSON that is cut short or malformed. {_RESUME}") from None
        try:
            self._bill(reply.get("usage") or {})
            return read(reply)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise KbenchError(
                f"{where} sent a reply with no answer: {self._quote(reply)} {_RESUME}"
            ) from None

    def _bill(self, usage: Mapping[str, Any]) -> None:
        self.count(
            requests=1,
            prompt_tokens=usage.get("prompt_tokens") or 0,
            completion_tokens=usage.get("completion_tokens") or 0,
            reused_prompt_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            reasoning_tokens=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
        )

    @functools.cached_property
    def _client(self) -> Any:
        key = self._key
        if not key and (self.url == OPENAI_URL or self.key_variable != KEY_VARIABLE):
            raise KbenchError(f"No API key. Set ${self.key_variable}, or name a server with -O base_url=URL.")
        if not (key.isascii() and key.isprintable()):
            raise KbenchError(f"${self.key_variable} holds a character that no key has. Copy it again.")
        # The SDK insists on a key, though a local server may want none.
        return require("openai", "api").OpenAI(
            base_url=self.url, api_key=key or "none", max_retries=self.retries, timeout=self.timeout
        )

    @property
    def _key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    def _quote(self, said: object) -> str:
        """A server's words on one line. Some repeat the key that they refuse."""
        text = str(said.get("message", said) if isinstance(said, dict) else said)
        text = text.replace(self._key, HIDDEN) if self._key else text
        return " ".join(redacted(text)[:400].split()).rstrip(".") + "."


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


# Reading replies, and noticing where the server did other than it was asked.


@dataclass(frozen=True)
class Answer:
    text: str
    length_limited: bool
    refused: bool


def read_answer(reply: Mapping[str, Any], max_tokens: int) -> Answer:
    """An answer that is missing by the model's own doing is empty. It stays in the mean, and is counted."""
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    text, reason = message.get("content") or message.get("refusal") or "", choice.get("finish_reason")
    if not isinstance(text, str) or reason in ("error", "abort") or not (text or reason):
        raise ValueError
    # Some servers count reasoning in the total alone.
    total = (usage.get("total_tokens") or 0) - (usage.get("prompt_tokens") or 0)
    written = max(usage.get("completion_tokens") or 0, total)
    if reason == "length" and 0 < written < max_tokens - 1:
        raise KbenchError(
            f"The server stopped an answer after {written:,} of the {max_tokens:,} tokens allowed, so its "
            "context is too short for the prompt and the answer. Enlarge it, or choose shorter tasks."
        )
    return Answer(text, reason == "length", reason == "content_filter" or bool(message.get("refusal")))


def check_read_whole(reply: Mapping[str, Any], texts: Sequence[str]) -> None:
    """Some servers drop what does not fit, and only their count of tokens shows it."""
    read, words = (reply.get("usage") or {}).get("prompt_tokens"), sum(len(text.split()) for text in texts)
    if read and words > 100 and read < 0.8 * words:
        raise KbenchError(
            f"The server read {read:,} tokens of a prompt of {words:,} words, so it seems to truncate. "
            "Enlarge its context. If it only miscounts, state its true limit with -O context_length=N."
        )


def score_of_row(reply: Mapping[str, Any], row: Row) -> float:
    """For a prompt that was sent as tokens."""
    values = _echoed(reply)["token_logprobs"]
    if len(values) - len(row.tokens) not in (0, 1) or values[0] is not None:
        raise KbenchError(
            f"The server scored {len(values):,} tokens of a prompt of {len(row.tokens):,}, so it cut the "
            "prompt or added to it."
        )
    return _total(values[row.start : len(row.tokens)])


def score_of_text(reply: Mapping[str, Any], continuation: str) -> float:
    """For a prompt that the server tokenised. Found from the end, since a BOS can shift the offsets."""
    echoed = _echoed(reply)
    tokens, written = echoed["tokens"], (reply.get("usage") or {}).get("completion_tokens", 1)
    start = end = len(tokens) - written
    spelt = ""
    while start > 0 and len(spelt) < len(continuation):
        start -= 1
        spelt = tokens[start] + spelt
    if spelt != continuation or start == end:
        raise KbenchError(
            f"The last tokens that the server scored spell {spelt!r:.60}, not the continuation "
            f"{continuation!r:.60}. If it takes prompts as tokens, as vLLM does, add -O tokenizer=ID with "
            "the model's Hugging Face tokenizer."
        )
    return _total(echoed["token_logprobs"][start:end])


def vectors(reply: Mapping[str, Any], count: int) -> list[list[float]]:
    rows = sorted(reply["data"], key=lambda row: row["index"])
    if [row["index"] for row in rows] != list(range(count)):
        raise KbenchError(f"The server returned {len(rows)} embeddings, not one for each of {count} texts.")
    return [row["embedding"] for row in rows]


def _echoed(reply: Mapping[str, Any]) -> Mapping[str, Any]:
    logprobs = reply["choices"][0].get("logprobs") or {}
    # One value is that of the generated token alone.
    if len(logprobs.get("token_logprobs") or ()) < 2:
        raise KbenchError(CANNOT_SCORE)
    return dict(logprobs)


def _total(values: Sequence[float | None]) -> float:
    if not (known := [value for value in values if value is not None]) or len(known) < len(values):
        raise KbenchError(CANNOT_SCORE)
    return math.fsum(known) if min(known) > _FLOOR else -math.inf


BACKEND = OpenAIModel
