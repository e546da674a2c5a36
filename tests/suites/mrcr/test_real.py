import pytest

import kbench

pytestmark = pytest.mark.real
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"tokens": [600, 1024], "transcripts": 1, "groups": 1}


def test_hf_reuses_a_transcript_for_its_second_question(cli, variant, summary_of, monkeypatch):
    monkeypatch.setattr("kbench.core.progress.LINE_SECONDS", 0)
    model = ["--model", f"hf:{MODEL}", "-O", "max_tokens=4"]
    assert (
        "reading a prompt: 384 of "
        in cli("run", "--protocol", variant(TINY), *model, "--output", "run").stderr
    )
    usage = summary_of("run")["usage"]
    assert 0.45 < usage["reused_prompt_tokens"] / usage["prompt_tokens"] < 0.5


def test_a_real_server_takes_the_chat_style(variant, llama_server):
    options = {"base_url": llama_server("-c", "8192"), "max_tokens": 4}
    summary = kbench.run(variant(TINY, style="chat"), "openai:SmolLM2-135M-Instruct", options=options)
    assert summary["details"]["t"]["questions"] == 2
    assert summary["usage"]["prompt_tokens"] > 1200


def test_smollm2_fits_4k_8k_and_is_refused_the_next_range(cli):
    command = ["run", "--protocol", "mrcr-synth-v1", "--model", f"hf:{MODEL}", "--dry-run"]
    error = cli(*command, "--task", "*_4K-8K", "--task", "2needle_8K-16K", status=2).stderr
    assert "These fit: --task 2needle_4K-8K --task 4needle_4K-8K --task 8needle_4K-8K" in error


def test_lengths_follow_a_users_tokenizer(exported, cli, variant, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.backend_tokenizer.enable_truncation(16)  # As some files have it.
    tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    sources = {"tokenizer": {"path": "tokenizer.json"}}
    for row in exported({"tokens": [4096, 8192]}, sources=sources):
        count = len(tokenizer.encode(row["queries"], add_special_tokens=False))
        assert int(row["context_len"]) == pytest.approx(count, rel=0.01)
        assert int(row["context_len"]) != pytest.approx(len(row["queries"]) / 4, rel=0.03)
    (tmp_path / "tokenizer.json").write_text("{}", encoding="utf-8")
    assert (
        "not a Hugging Face tokenizer" in cli("run", "--protocol", variant(sources=sources), status=2).stderr
    )
