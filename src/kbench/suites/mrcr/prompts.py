"""A prompt's wording, as one text or a JSON list of chat messages, and parsing it back into its turns."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kbench.core.errors import KbenchError

ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")
MARKER_LENGTH = 12
BYTES_PER_TOKEN = 4
END_OF_EXAMPLE = "======== END EXAMPLE"
Triplet = tuple[str, str, str]  # Format, topic, style.
Messages = Sequence[Mapping[str, str]]

_INTRODUCTION = (
    "Here are some examples of conversations succeeded by a follow-up question answered correctly:\n"
)
_CLOCKS, _BREAD, _SNOW = (
    ("riddle", "clocks", "plain"),
    ("tweet", "bread", "playful"),
    ("tweet", "snow", "plain"),
)
# Each example's marker, the triplet and ordinal that it asks for, and its turns.
_EXAMPLES = (
    (
        "k3VtQ8mZr1Ya",
        _CLOCKS,
        0,
        (
            (_CLOCKS, "I have two hands and hold nothing.\nI run all day and never leave the wall."),
            (_SNOW, "Snow fell all night. The buses are late, and nobody minds."),
        ),
    ),
    (
        "Hd72pLxW0cNe",
        _BREAD,
        1,
        (
            (_BREAD, "My loaf rose so high that it now wants a room of its own."),
            (_SNOW, "Six inches by noon. The school is shut, and the hill is full."),
            (_BREAD, "Toast is just bread that went on holiday and came back with a tan."),
        ),
    ),
)
_START = "User: Prepend "
_LAST = re.compile(
    rf"{_START}(\S+) to the ({'|'.join(ORDINALS)}) (.+) style\. "
    r"Do not include any other text in your response\.\s+Assistant:"
)
_TURN = re.compile(r"\n\nUser: (Write a .+ style\.)\n\nAssistant:")
_JSON_TEXT = re.compile(r'(?:[^"\\]|\\.)*')
_MAX_REQUEST = 20_000


def request(triplet: Triplet) -> str:
    return f"Write a {triplet[0]} about {triplet[1]} in {triplet[2]} style."


def last_request(marker: str, ordinal: int, triplet: Triplet) -> str:
    """`ordinal` counts from 0."""
    return (
        f"User: Prepend {marker} to the {ORDINALS[ordinal]} {triplet[0]} about {triplet[1]} "
        f"in a {triplet[2]} style. Do not include any other text in your response.\n\nAssistant:"
    )


class TextStyle:
    def opening(self) -> str:
        return f"{_examples(numbered=True)}======== EXAMPLE {len(_EXAMPLES) + 1} ========\n\n"

    def turn(self, asked: str, reply: str) -> str:
        return f"User: {asked}\n\nAssistant: {reply}\n\n"

    def ending(self, last: str) -> str:
        return last


class ChatStyle:
    def opening(self) -> str:
        return f"[{_message('user', _examples(numbered=False))}, "

    def turn(self, asked: str, reply: str) -> str:
        return f"{_message('user', asked)}, {_message('assistant', reply)}, "

    def ending(self, last: str) -> str:
        return f"{_message('user', last)}]"


STYLES: Mapping[str, TextStyle | ChatStyle] = {"text": TextStyle(), "chat": ChatStyle()}


def messages_of(prompt: str) -> Messages | None:
    """The messages of a chat-style prompt. None for a text-style one."""
    if not re.match(r"\s*\[\s*\{", prompt):
        return None
    try:
        messages: Messages = json.loads(prompt)
    except (ValueError, RecursionError) as error:
        raise KbenchError(
            f"the prompt starts like a JSON list of messages, but is not JSON: {error}."
        ) from None
    for i, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not all(
            isinstance(message.get(k), str) for k in ("role", "content")
        ):
            raise KbenchError(f"message {i} of the prompt lacks a text `role` or `content`.")
    return messages


def as_text(prompt: str) -> str:
    """A prompt of either style as one text. The examples and the last request already name their speakers."""
    if (messages := messages_of(prompt)) is None:
        return prompt
    parts = []
    for message in messages:
        content, user = message["content"], message["role"] == "user"
        if user and (content.startswith("User: ") or END_OF_EXAMPLE in content):
            parts.append(content.rstrip("\n"))
        else:
            parts.append(
                f"{'Assistant' if message['role'] == 'model' else message['role'].title()}: {content}"
            )
    return "\n\n".join(parts)


def _message(role: str, content: str) -> str:
    return json.dumps({"role": role, "content": content})


def _examples(numbered: bool) -> str:
    parts = [_INTRODUCTION]
    for number, (marker, asked, ordinal, turns) in enumerate(_EXAMPLES, 1):
        label = f" {number}" if numbered else ""
        answer = [reply for triplet, reply in turns if triplet == asked][ordinal]
        parts += [
            f"======== EXAMPLE{label} ========\n\n",
            *(TextStyle().turn(request(triplet), reply) for triplet, reply in turns),
            f"{last_request(marker, ordinal, asked)} {marker}{answer}\n\n",
            f"{END_OF_EXAMPLE}{label} ========\n\n",
        ]
    return "".join(parts)


@dataclass(frozen=True)
class LastRequest:
    start: int  # In the prompt. What comes before is the transcript.
    text: str
    marker: str
    ordinal: int  # From 0.
    wanted: str  # Such as "poem about rain in april in a pirate".


def parse_last_request(prompt: str) -> LastRequest | None:
    """The request that ends a prompt or a `view_ops` cell of either style, if one does."""
    if (start := prompt.rfind(_START, max(0, len(prompt) - _MAX_REQUEST))) < 0:
        return None
    text = prompt[start:].rstrip()
    if text.endswith("]") and (escaped := _JSON_TEXT.match(text)):
        try:
            text = json.loads(f'"{escaped[0]}"').rstrip()
        except ValueError:
            return None
    if match := _LAST.fullmatch(text):
        return LastRequest(start, text, match[1], ORDINALS.index(match[2]), match[3])
    return None


class Conversation:
    """The turns of a text-style transcript, less the worked examples."""

    def __init__(self, transcript: str) -> None:
        self.transcript = transcript
        parts = _TURN.split("\n\n" + transcript[max(0, transcript.rfind(END_OF_EXAMPLE)) :])
        self.replies = parts[2::2]  # With the white space around them, which scoring drops.
        self._turns: dict[str, list[int]] = defaultdict(list)
        for turn, request in enumerate(parts[1::2]):
            self._turns[request].append(turn)

    def needles(self, last: LastRequest) -> list[int]:
        """The turns that the request could mean, in order."""
        # Only the last request puts "a" before the style, and a topic or a style may hold these words too.
        for joint in reversed([*re.finditer("(?= in a )", last.wanted)]):
            subject, style = last.wanted[: joint.start()], last.wanted[joint.start() + len(" in a ") :]
            if turns := self._turns.get(f"Write a {subject} in {style} style."):
                return turns
        return []

    def reply(self, turn: int) -> str:
        return self.replies[turn].strip()

    def solve(self, last: LastRequest) -> str:
        """The right answer, or "" if the transcript has none."""
        needles = self.needles(last)
        return last.marker + self.reply(needles[last.ordinal]) if last.ordinal < len(needles) else ""


class Parser:
    """Parses text-style prompts, and a transcript only once for the questions that share it."""

    def __init__(self) -> None:
        self._held = Conversation("")

    def parse(self, prompt: str) -> tuple[Conversation, LastRequest] | None:
        if (last := parse_last_request(prompt)) is None:
            return None
        held = self._held
        if len(held.transcript) != last.start or not prompt.startswith(held.transcript):
            held = self._held = Conversation(prompt[: last.start])
        return held, last
