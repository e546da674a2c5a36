"""Tiny random models of many architectures, against their own plain passes."""

import functools

import pytest
from architectures import SETTINGS, build, plain_score, tiny
from asking import score
from hypothesis import given, settings
from hypothesis import strategies as st

from kbench.core.errors import KbenchError
from kbench.models.backends.hf import HuggingFaceModel
from kbench.models.backends.lm_eval import HarnessModel
from kbench.models.tokens import Encoder, Row

pytestmark = pytest.mark.real
TREES = {"gpt2", "llama", "mistral", "gpt_neo", "phi3", "gpt_neox", "gemma2", "opt", "mixtral"}
REWINDS = TREES - {"phi3"} | {"bloom", "mpt", "falcon"}
REREADS = {"phi3"}  # Its positions depend on the whole length.
TALK = [(7 * i) % 60 + 1 for i in range(50)]


class Numbers(Encoder):
    def __init__(self):
        pass

    def ends(self, stated):
        return set()

    def decode(self, tokens):
        return "".join(f"{token} " for token in tokens)


def tokens_read(model, work):
    read = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, x: read.append(x[0].numel())):
        work()
    return sum(read)


@pytest.mark.parametrize("kind", SETTINGS)
def test_sharing_agrees_with_plain_scoring_or_is_not_used(kind):
    from kbench.models.inference import Scorer, check_causal

    check_causal(kind, tiny(kind))
    scorer = Scorer(tiny(kind), 100, share=True)
    assert scorer.shares == (kind in TREES)
    part = st.lists(st.integers(1, 3), min_size=1, max_size=8)

    @settings(max_examples=12 if kind in TREES else 3)
    @given(part, st.lists(st.tuples(part, part), min_size=2, max_size=6))
    def agrees(shots, pairs):
        rows = [Row((*shots, *given, *end), len(shots + given)) for given, end in pairs]
        rows.append(Row((5, *shots * 60, 1, 2)[:60], 50))  # Longer than any window here.
        rows += [Row((*TALK, *given, *end), len(TALK + given)) for given, end in pairs]
        assert scorer(rows) == pytest.approx([plain_score(tiny(kind), row) for row in rows], abs=1e-3)

    agrees()


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_context_is_read_once_for_nine_candidates(kind):
    from kbench.models.inference import Scorer

    scorer, rows = Scorer(tiny(kind), 100, share=True), [Row((*TALK, i, 3, 4), 50) for i in range(9)]
    assert scorer(rows) == pytest.approx([plain_score(tiny(kind), row) for row in rows], abs=1e-3)
    assert (tokens_read(tiny(kind), lambda: scorer(rows)) <= 49 + 9 * 3) == (kind not in REREADS)


@pytest.mark.parametrize("kind", SETTINGS)
def test_generation_is_greedy_whatever_prefix_is_kept_and_whatever_the_batch(kind):
    import torch

    from kbench.models.inference import Generator

    keeping, fresh = (Generator(tiny(kind), Numbers(), 7, share) for share in (True, False))
    prompts = [[*TALK, 1, 2], [*TALK, 3], [*TALK, 3], TALK[:9], [5], TALK]
    replies = [keeping(prompt, 6) for prompt in prompts]
    assert [reply.text for reply in replies] == [fresh(prompt, 6).text for prompt in prompts]
    assert [reply.reused for reply in replies] == ([0, 50, 50, 8, 0, 0] if kind in REWINDS else [0] * 6)
    batched = fresh.together(prompts[2:5], 6, False)
    assert [reply.text for reply in batched] == [reply.text for reply in replies[2:5]]
    for prompt, reply in zip(prompts, replies, strict=True):
        new = [*map(int, reply.text.split())]
        with torch.inference_mode():
            logits = tiny(kind)(torch.tensor([prompt + new[:-1]]), use_cache=False).logits
        assert logits[0, -6:].argmax(1).tolist() == new


@pytest.mark.parametrize("hidden", [False, True])
def test_a_hybrid_in_bfloat16_is_scored_in_plain_batches(hidden, monkeypatch):
    from kbench.models.inference import Scorer

    if hidden:  # As when a config does not show its recurrent layers, and only the trial can tell.
        monkeypatch.setattr("kbench.models.inference.only_attends", lambda _: True)
    scorer = Scorer(build("granitemoehybrid", initializer_range=0.02).bfloat16(), 100, share=True)
    assert not scorer.shares and (hidden or not scorer.stateful)
    assert Scorer(build("llama", initializer_range=0.02).bfloat16(), 100, share=True).shares


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_a_model_that_keeps_only_its_last_logits_is_scored(kind):
    from kbench.models.inference import Scorer

    model = build(kind)

    @functools.wraps(forward := model.forward)
    def counting(*arguments, logits_to_keep=0, **inputs):  # As flash-linear-attention's models do.
        output = forward(*arguments, **inputs)
        output.logits = output.logits[:, -logits_to_keep:]
        return output

    model.forward = counting
    rows = [Row((1, 2, 3, 4, 5), 3), Row((1, 2, 6, 7), 2), Row((9, 8, 7), 2)]
    assert Scorer(model, 100, True)(rows) == pytest.approx([plain_score(model, r) for r in rows], abs=1e-3)


@pytest.mark.parametrize(("kind", "runs"), [("rwkv", True), ("jamba", True), ("opt", False), ("gpt2", False)])
def test_only_a_table_of_positions_bounds_the_context(kind, runs, root):
    import transformers

    build(
        kind, 131, **{"context_length" if kind == "rwkv" else "max_position_embeddings": 16}
    ).save_pretrained("m")
    transformers.AutoTokenizer.from_pretrained(root / "tests/stored/inputs/causal").save_pretrained("m")
    pair = ("a long context " * 3, "ends")
    for model in (
        HuggingFaceModel("m", context_length=8192),
        HarnessModel("hf", pretrained="m", max_length=8192),
    ):
        if runs:
            expected = plain_score(build(kind, 131), model._encoder.row(*pair))
            assert score(model, [pair]) == pytest.approx([expected], abs=1e-3)
        else:
            with pytest.raises(KbenchError, match="no positions past 16"):
                score(model, [pair])
