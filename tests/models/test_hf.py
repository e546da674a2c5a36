"""The `hf:` back end on a tiny folder with random weights, and then on real models."""

import pytest
from architectures import plain_score, tiny
from asking import generate, score

from kbench.core.errors import KbenchError
from kbench.models.backends.hf import HuggingFaceModel

pytestmark = pytest.mark.real
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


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


def test_a_long_prompt_is_read_in_pieces_and_only_once(folder):
    model, read = HuggingFaceModel(folder, batch_tokens=64), []
    model.generate(["The trials come first."], 1)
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
    assert not any(answer.outcome for answer in answers) and smol.count_tokens(question) > 30
