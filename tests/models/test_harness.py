import pytest
from asking import generate, score

from kbench.core.errors import KbenchError
from kbench.models.backends.hf import HuggingFaceModel
from kbench.models.backends.lm_eval import HarnessModel

MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def wrapped():
    return HarnessModel("hf", pretrained=MODEL, max_length=32)


def test_a_local_back_end_needs_a_model():
    with pytest.raises(KbenchError, match="-O pretrained=ID"):
        HarnessModel("vllm")


@pytest.mark.real
def test_lm_eval_answers_as_the_hf_back_end_does(wrapped):
    own, pairs = HuggingFaceModel(MODEL), [("Ans", "wer"), ("", "The"), ("because the cup", " was full.")]
    assert wrapped.loglikelihood(pairs) == pytest.approx(own.loglikelihood(pairs), abs=1e-3)
    prompts = ["One, two, three,", "The capital of France is"]
    assert wrapped.generate(prompts, 4) == own.generate(prompts, 4)
    assert wrapped.provenance["revision"] == own.revision


@pytest.mark.real
def test_what_lm_eval_would_truncate_is_refused(wrapped):
    with pytest.raises(KbenchError, match="32 tokens at most, but a prompt needs 41"):
        score(wrapped, [(" a" * 40, " b")])
    with pytest.raises(KbenchError, match="needs 30 and 3 for the answer"):
        generate(wrapped, [" a" * 30], 3)


@pytest.mark.real
def test_an_unknown_back_end_is_named():
    with pytest.raises(KbenchError, match="Did you mean 'vllm'"):
        HarnessModel("vlm").generate(["a"], 1)


@pytest.mark.real
def test_a_chat_back_end_is_sent_the_prompt_as_a_message(scripted_server):
    scripted_server.reply = lambda _: {"choices": [{"index": 0, "message": {"content": "yes"}}]}
    url = f"{scripted_server.url}/chat/completions"
    assert HarnessModel("local-chat-completions", model="m", base_url=url).generate(["p"], 5) == ["yes"]
    assert scripted_server.requests[0]["messages"] == [{"role": "user", "content": "p"}]
