"""Replies from a seeded grammar. Its words are frozen: any change to them changes mrcr-synth-v1.

Once a text has 200 characters, difflib anchors matches only on its rare characters. Ordinary English
has so many that unrelated texts of this length score 3.5%, which would lift the noise rates. So `WORDS`
keeps to fourteen letters, and every sentence but the first starts with T: few characters are then rare.
"""

import functools
import re
from collections.abc import Sequence

import numpy as np

from kbench.core.seeds import below


def _words(text: str) -> tuple[str, ...]:
    return tuple(word.replace("_", " ") for word in text.split())


_PROSE, _PARAGRAPHS = (" ",), ("\n\n", " ")
# A format's name, and what stands between its sentences, in rotation.
FORMATS = {
    "poem": ("\n", "\n", "\n", "\n\n"),
    "song": ("\n", "\n\n"),
    "riddle": ("\n",),
    "lullaby": ("\n", "\n", "\n\n"),
    "short story": _PARAGRAPHS,
    "letter": _PARAGRAPHS,
    "news report": _PARAGRAPHS,
    "blog post": _PARAGRAPHS,
    "fable": _PROSE,
    "diary entry": _PROSE,
    "speech": _PROSE,
    "postcard": _PROSE,
    "travel note": _PROSE,
    "legend": _PROSE,
    "monologue": _PROSE,
    "bedtime story": _PROSE,
}

# A style's name, and five phrases that set its tone.
STYLES = {
    "cheerful": _words("elated content delighted pleased radiant"),
    "gloomy": _words("sad desolate in_tears dour depressed"),
    "formal": _words("polite courteous correct proper sedate"),
    "casual": _words("idle at_ease relaxed unhurried loose"),
    "mysterious": _words("unseen hooded hidden silent in_secret"),
    "dramatic": _words("distraught stunned in_despair ruined undone"),
    "gentle": _words("tender soft considerate hushed kind"),
    "heroic": _words("dauntless resolute intrepid stout proud"),
    "comic": _words("upside_down tickled addled in_stitches tipsy"),
    "grumpy": _words("cross sour irritated curt sullen"),
    "dreamy": _words("half_asleep entranced distant adrift enchanted"),
    "hurried": _words("in_haste rushed late pressed hot_and_red"),
    "nervous": _words("tense unsure startled scared hesitant"),
    "scholarly": _words("learned precise studious erudite curious"),
    "romantic": _words("ardent passionate enraptured smitten fond"),
    "calm": _words("serene patient placid cool still"),
}

SUBJECTS = _words(
    """otters herons lanterns glaciers orchards camels comets ferries spiders trains meadows castles dolphins
    candles horses islands lemons mirrors pianos radios roses sailors shadows snails storms tigers towers
    turtles wagons whales windmills acorns canals cellars deserts dragons eagles engines forests fountains
    gardens hamsters lions magnets moths planets puppets salmon"""
)
SETTINGS = ("", *_words("_in_winter _in_spring _at_dawn _at_night _in_the_rain _of_the_north _of_old"))
TOPICS = tuple(subject + setting for subject in SUBJECTS for setting in SETTINGS)

WORDS = {
    "name": _words(
        """Ada Anton Arlo Basil Bruno Carla Cato Colin Dara Dorian Edith Elias Ernest Fern Flora Gita Greta
        Hana Harold Ida Irene Jonas Judith Karl Kira Lars Lucia Marta Milo Nadia Nestor Odette Oscar Petra
        Pilar Quentin Ralph Rosa Silas Soren Una Ursula Vera Victor Walter Wanda Xenia Yara Zelda"""
    ),
    "person": _words(
        """sailor tailor painter hunter teacher doctor dancer soldier student shepherd healer actor artist
        author captain carpenter cousin curator dentist editor elder herald hostess inspector nurse orator
        pilot poet porter potter priest printer reporter scholar senator sister sculptor tenant tourist
        trader tutor uncle aunt child conductor courier director duchess hero historian innocent lad
        lieutenant outsider parson pirate prince princess pupil recruit rider scientist scout sentinel"""
    ),
    "thing": _words(
        """ladder candle letter saddle chain chair chest coat coin cradle curtain cushion horn lantern needle
        oar parcel pearl pencil plate portrait rattle rope sandal sail saucer scroll seashell shield shoe
        sled spoon statue stone stool teapot thread torch tunic urn carpet anchor chisel cord crate dish harp
        ladle lute sash satchel trellis apron carrot cello chart cup hat onion peach radio shirt"""
    ),
    "quality": _words(
        """old little tall thin round red silent cold hot sour neat plain rare rich rude sad short stern
        stout tired ancient curious dented distant dull earnest ornate pale polished rusted scarlet scented
        secret slender solid splendid stained tattered torn unusual honest restless clean loud lost hidden
        painted coarse crude delicate hideous odd precious sacred spotless special upturned"""
    ),
    "handled": _words(
        """carried cleaned counted hid held lost noticed opened painted raised sold stole studied touched
        traded turned hauled collected hoisted inspected ordered polished pulled pushed rescued restored
        returned rolled shared sorted tossed tested treasured untied chose dusted rinsed sent shielded stored
        tied clutched dropped patched repaired scratched snatched spotted"""
    ),
    "went": _words(
        """ran sat stood slept rested danced hurried strolled paused sailed shouted stared strode listened
        toiled rode dined crouched chatted circled crept dashed halted leaned paced read settled slid snored
        trotted cheered coasted hesitated hopped nodded raced recited retreated sauntered shuddered"""
    ),
    "spoke": _words("said cried called added insisted announced declared shouted noted replied"),
    "discussed": _words(
        """studied recalled praised discussed considered pictured cherished pondered adored painted
        recorded saluted"""
    ),
    "place": _words(
        """hill shore road station castle cellar church hall house inn island ocean orchard palace pier pond
        school shed street terrace theatre tunnel arch attic canal chapel coast desert dune estate hostel hut
        lane oasis pasture port ruin trail cathedral citadel corridor hotel porch prairie studio"""
    ),
    "near": _words("near under inside outside around past at across opposite"),
    "the": _words("the this that one her his our their each another"),
    "start": _words("The The This That Their"),
    "then": _words("Then There Thus"),
    "and": _words("and then and_then and_later and_soon"),
    "as": _words("as until since once and so"),
    "is": _words("is sounds is_not is_too is_so is_still turned appears"),
}

# The first sentence of a text has its topic's subject and its style's tone.
OPENINGS = (
    "{name} {discussed} {subject} and turned {tone}",
    "{name} {went} {tone} and {discussed} {subject}",
    "{name} {discussed} {subject} {near} {the} {place} and stood {tone}",
    "{name} sat {tone} as {the} {person} {discussed} {subject}",
)
SENTENCES = (
    "{then} {the} {person} {handled} {the} {quality} {thing}",
    "{start} {person} {went} {near} {the} {place}",
    "{start} {quality} {person} {handled} {the} {thing} {and} {went}",
    "{then} {the} {quality} {person} {went}",
    "{start} {person} {went} {as} {the} {person} {handled} {the} {thing}",
    "{start} {thing} {near} {the} {place} {is} {quality}",
    "{start} {person} {handled} {the} {thing} {near} {the} {place}",
    "{start} {person} {went} {and} {handled} {the} {quality} {thing}",
    "{start} {quality} {person} {went} {near} {the} {place}",
    "{start} {place} {is} {quality} {as} {the} {person} {went}",
    "{start} {person} {spoke} that {the} {thing} {is} {quality}",
)


FEWEST_SENTENCES, MOST_SENTENCES = 7, 10
_END = "\0"


class Grammar:
    """A pool with an endless supply of texts for every triplet.

    A sentence is a row of slots. Each slot is a range of `pieces`, and a draw picks one piece from it.
    """

    names = (tuple(FORMATS), TOPICS, tuple(STYLES))

    def __init__(self) -> None:
        self._pieces = ["", _END]
        rows = [self._slots(sentence) for sentence in (*OPENINGS, *SENTENCES)]
        width = max(map(len, rows))
        # The last row is no sentence, which pads the shorter texts.
        self._table = np.array([row + [(0, 1, 0, 0)] * (width - len(row)) for row in [*rows, []]], np.int32)
        joints = [[cycle[i % len(cycle)] for i in range(MOST_SENTENCES)] for cycle in FORMATS.values()]
        self._joints = np.array([[self._add([joint]) for joint in row] for row in joints])
        self._lookup = np.array(self._pieces, object)

    def triplets(self, texts: int) -> np.ndarray:
        """int[triplets, 3]: those that have this many distinct texts."""
        return np.indices([len(names) for names in self.names]).reshape(3, -1).T

    def write(self, triplets: np.ndarray, each: int, bits: np.random.PCG64) -> list[str]:
        """`each` texts for every row of int[triplets, 3], one triplet after another."""
        formats, topics, styles = np.repeat(triplets, each, axis=0).T
        count, openings = len(formats), len(OPENINGS)
        sentences = FEWEST_SENTENCES + below(bits, MOST_SENTENCES - FEWEST_SENTENCES + 1, (count, 1))
        rows = openings + below(bits, len(SENTENCES), (count, MOST_SENTENCES))
        rows[:, 0] = below(bits, openings, count)
        rows[np.arange(MOST_SENTENCES) >= sentences] = -1

        first, size, by_topic, by_style = (column[rows] for column in self._table.transpose(2, 0, 1))
        chosen = first + (below(bits, 2**16, size.shape) * size >> 16)
        chosen += by_topic * topics[:, None, None] + by_style * styles[:, None, None]
        joints = np.where(np.arange(1, MOST_SENTENCES + 1) < sentences, self._joints[formats], 0)
        joints[:, -1] = self._pieces.index(_END)
        pieces = np.concatenate([chosen, joints[:, :, None]], axis=2)
        return "".join(self._lookup[pieces[pieces > 0]].tolist()).split(_END)[:-1]

    def _slots(self, sentence: str) -> list[tuple[int, int, int, int]]:
        """Each slot's first piece, its size, and how far a topic and a style move it."""
        slots = []
        for before, kind in re.findall(r"([^{]*)\{(\w+)\}", sentence):
            if kind == "subject":
                subjects = [subject for subject in SUBJECTS for _ in SETTINGS]
                slots.append((self._add(subjects, before), 1, 1, 0))
            elif kind == "tone":
                tones = [word for words in STYLES.values() for word in words]
                size = len(tones) // len(STYLES)
                slots.append((self._add(tones, before), size, 0, size))
            else:
                slots.append((self._add(WORDS[kind], before), len(WORDS[kind]), 0, 0))
        return [*slots, (self._add(["."]), 1, 0, 0)]

    def _add(self, words: Sequence[str], before: str = "") -> int:
        self._pieces += [before + word for word in words]
        return len(self._pieces) - len(words)


@functools.cache
def grammar() -> Grammar:
    return Grammar()
