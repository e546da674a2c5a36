"""These tests use only what a release promised its users, so that they outlive any change inside kbench."""

import os
import re
import shutil
import zlib
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def _inputs(_own_folders, monkeypatch):
    """The stored commands name their files from the current folder."""
    shutil.copytree(STORED / "inputs", Path.cwd(), dirs_exist_ok=True)
    monkeypatch.syspath_prepend(STORED / "suite")
    monkeypatch.setenv("PYTHONPATH", str(STORED / "suite"), prepend=os.pathsep)
    # lm-eval's version is in its fingerprints, and the first one on the path counts.
    metadata = Path("versions/lm_eval-0.4.13.dist-info/METADATA").resolve()
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Metadata-Version: 2.1\nName: lm_eval\nVersion: 0.4.13\n", encoding="utf-8")
    monkeypatch.syspath_prepend(metadata.parents[1])


def reply(body):
    """Each answer depends on its prompt, so that other prompts give other numbers."""
    if "input" in body:
        vectors = [list(zlib.crc32(text.encode()).to_bytes(4, "big")) for text in body["input"]]
        return {"data": [{"index": i, "embedding": vector} for i, vector in enumerate(vectors)]}
    if body.get("echo"):
        tokens = [*re.findall(r"\s*\S+", body["prompt"]), " new"]
        values = [None, *[-1 - zlib.crc32(body["prompt"].encode()) % 97] * (len(tokens) - 1)]
        usage = {"prompt_tokens": len(tokens) - 1, "completion_tokens": 1}
        return {"choices": [{"logprobs": {"tokens": tokens, "token_logprobs": values}}], "usage": usage}
    texts = [message["content"] for message in body["messages"]] if "messages" in body else [body["prompt"]]
    if markers := re.findall(r"Prepend (\w+)", texts[-1]):
        text = markers[-1] + "".join(texts)[-300:-200]
    else:
        text = re.findall(r"Input: (.*)", texts[-1])[-1]
    answer = {"message": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
    return {"choices": [{"index": 0, **answer, "finish_reason": "stop"}]}


@pytest.fixture
def requests(scripted_server, monkeypatch):
    """What the server is sent. A fingerprint holds the stored address, so the server stands in as a proxy."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", scripted_server.url.removesuffix("/v1"))
    scripted_server.reply = reply
    return scripted_server.requests


@pytest.fixture
def prompts():
    """What any torch model reads of the stored items. A trial at loading has none of their words."""
    import torch

    read = []

    def hook(module, arguments):
        if isinstance(module, torch.nn.Embedding) and arguments:
            # In the stored checkpoints a token's number is its character's.
            text = "".join(map(chr, arguments[0].flatten().tolist()))
            read.extend(re.findall(r"the jug|Input: |Prepend |topic\d", text))

    with torch.nn.modules.module.register_module_forward_pre_hook(hook):
        yield read
