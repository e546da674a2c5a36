"""The `hf:` back end on tiny models of many architectures, with random weights, and then on real ones."""

import functools

import pytest
from asking import generate, score
from hypothesis import given, settings
from hypothesis import strategies as st

from kbench.core.errors import KbenchError
from kbench.models.backends.hf import HuggingFaceModel
from kbench.models.tokens import Row

pytestmark = pytest.mark.real
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
_LLAMA = {"intermediate_size": 32, "num_key_value_heads": 2}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 1e4}
# Each architecture's settings, whether it can read a tree, and whether its cache can be cut back.
KINDS = {
    "gpt2": ({}, True, True),
    "llama": (_LLAMA, True, True),
    "mistral": ({**_LLAMA, "sliding_window": 44}, True, True),
    "gpt_neo": ({"attention_types": [[["global", "local"], 1]], "window_size": 44}, True, True),
    "phi3": ({**_LLAMA, "original_max_position_embeddings": 44, "rope_parameters": _LONGROPE}, True, False),
    "bloom": ({}, False, True),
    "lfm2": ({**_LLAMA, "layer_types": ["conv", "full_attention"]}, False, False),
    "mamba": ({}, False, False),
}


@functools.cache
def tiny(kind, vocab_size=64):
    import torch
    import transformers

    torch.manual_seed(0)
    ends = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocab_size, **ends, **_TINY, **KINDS[kind][0])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def plain_score(model, row):
    """The definition: one sequence, every logit."""
    import torch

    with torch.inference_mode():
        logs = model(torch.tensor([row.tokens[:-1]])).logits[0].double().log_softmax(-1)
    return sum(float(logs[i - 1, row.tokens[i]]) for i in range(row.start, len(row.tokens)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import transformers

    path = tmp_path_factory.mktemp("tiny")
    tiny("gpt2", 50257).save_pretrained(path)
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained(path)
    return str(path)


@pytest.fixture(scope="module")
def smol():
    return HuggingFaceModel(SMOL)


@pytest.mark.parametrize("kind", KINDS)
def test_sharing_agrees_with_plain_scoring_or_is_not_used(kind):
    from kbench.models.inference import Scorer

    scorer = Scorer(tiny(kind), 100, share=True)
    assert scorer.shares == KINDS[kind][1]
    part = st.lists(st.integers(1, 3), min_size=1, max_size=8)

    @settings(max_examples=12)
    @given(part, st.lists(st.tuples(part, part), min_size=2, max_size=6))
    def agrees(shots, pairs):
        rows = [Row((*shots, *given, *end), len(shots + given)) for given, end in pairs]
        rows.append(Row((5, *shots * 60, 1, 2)[:60], 50))  # Longer than any window here.
        assert scorer(rows) == pytest.approx([plain_score(tiny(kind), row) for row in rows], abs=1e-3)

    agrees()


@pytest.mark.parametrize("kind", KINDS)
def test_a_kept_prefix_changes_no_answer(kind):
    from kbench.models.inference import Generator

    class Numbers:
        eos_token_id = None

        def decode(self, tokens, **_):
            return "".join(f"{token} " for token in tokens)

    keeping, fresh = (Generator(tiny(kind), Numbers(), 7, share) for share in (True, False))
    talk = [(7 * i) % 60 + 1 for i in range(50)]
    prompts = [[*talk, 1, 2], [*talk, 3], [*talk, 3], talk[:9], [5], talk]
    replies = [keeping(prompt, 6) for prompt in prompts]
    assert [reply.text for reply in replies] == [fresh(prompt, 6).text for prompt in prompts]
    assert [reply.reused for reply in replies] == ([0, 50, 50, 8, 0, 0] if KINDS[kind][2] else [0] * 6)


def test_a_long_prompt_is_read_in_pieces_and_only_once(folder):
    model, read = HuggingFaceModel(folder, batch_tokens=64), []
    model._model.get_input_embeddings().register_forward_pre_hook(lambda _, x: read.append(x[0].numel()))
    model.generate(["one two " * 400 + "first"], 1)
    assert max(read) == 64 and sum(read) == 801
    model.generate(["one two " * 400 + "second question"], 1)
    assert sum(read) == 803 and model.usage["reused_prompt_tokens"] == 800


def test_half_precision_is_not_summed_in(folder):
    pair = [("Count:", " one two" * 500)]
    [half], [full] = (
        HuggingFaceModel(folder, dtype=name).loglikelihood(pair) for name in ("bfloat16", "float32")
    )
    assert full < -8192  # Where bfloat16 counts in steps of 64.
    assert half == pytest.approx(full, abs=8) and half != round(half)


def test_nothing_is_truncated_and_the_budget_counts(folder):
    model = HuggingFaceModel(folder)
    with pytest.raises(KbenchError, match="1,024 tokens at most, but a prompt needs 1,025"):
        score(model, [("a", " a"), (" a" * 1024, " a")])
    with pytest.raises(KbenchError, match="needs 1,000 and 25 for the answer"):
        generate(model, ["short", " a" * 1000], 25)
    assert "_model" not in vars(model)
    with pytest.raises(KbenchError, match="no positions past 1,024"):
        score(HuggingFaceModel(folder, context_length=2048), [("a", " a")])


def test_a_folder_that_is_no_whole_causal_model_is_refused(folder, tmp_path):
    import shutil

    import transformers

    def refused(cause, **change):
        if change:
            transformers.AutoConfig.from_pretrained(folder, **change).save_pretrained("copy")
        with pytest.raises(KbenchError, match=cause):
            HuggingFaceModel("copy").loglikelihood([("a", " b")])

    shutil.copytree(folder, "copy")
    refused("no weights for", n_layer=3)
    refused("not a causal language model", architectures=["BertForMaskedLM"])
    for file in tmp_path.glob("copy/tokenizer*"):
        file.unlink()
    refused("tokenizer", n_layer=2)
    with pytest.raises(KbenchError, match="no chat template"):
        HuggingFaceModel(folder).chat([[{"role": "user", "content": "hi"}]], 1)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_scores_depend_on_neither_sharing_nor_the_batch(name, smol):
    model = smol if name == SMOL else HuggingFaceModel(name)
    shots = "The cup was full because she poured the tea into it.\n" * 3 + "The van stopped since the"
    pairs = [("A", " cat."), (f"{shots} van", " was too tall."), (f"{shots} low bridge", " was too tall.")]
    together = model.loglikelihood(pairs)
    assert model._scorer.shares
    assert together == pytest.approx(
        [plain_score(model._model, model._encoder.row(*p)) for p in pairs], abs=1e-3
    )
    assert together == pytest.approx([model.loglikelihood([pair])[0] for pair in pairs], abs=1e-4)


def test_a_chat_model_answers_and_ends_its_turn(smol):
    question = "What is the capital of France?"
    answers = smol.generate([question], 16) + smol.chat([[{"role": "user", "content": question}]], 16)
    assert answers == ["The capital of France is Paris."] * 2
    assert not smol.usage["length_limited"] and smol.count_tokens(question) > 30
