"""The adapter and the trained examples, which need torch."""

import pkgutil
import sys

import numpy as np
import pytest
from architectures import SETTINGS, tiny

import kbench
from kbench.suites import keyed
from kbench.suites.keyed import Task, TokenLayout
from kbench.suites.keyed.model import state_bytes

pytestmark = pytest.mark.real
LAYOUT = TokenLayout()


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture(scope="module")
def batch():
    return Task.load("keyed-v1", "N4_L8_V16").batches(6, 0)[0]


@pytest.fixture
def build(torch, root, monkeypatch):
    import transformers

    monkeypatch.syspath_prepend(root / "examples")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sizes = {"vocab_size": LAYOUT.size, "hidden_size": 32, "num_hidden_layers": 2}
    attention = {**sizes, "num_attention_heads": 2, "initializer_range": 0.2, "max_position_embeddings": 64}

    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.gru = (
                torch.nn.Embedding(LAYOUT.size, 16),
                torch.nn.GRU(16, 16, batch_first=True),
            )

        def forward(self, tokens, state=None):
            outputs, last = self.gru(self.embedding(tokens), None if state is None else state[None])
            return outputs, last[0]

    class Stateless(Recurrent):
        def forward(self, tokens):
            return super().forward(tokens)[0]

    class Forgetful(Recurrent):
        def forward(self, tokens, state=None):
            return super().forward(tokens)

    def of(config):
        return lambda: transformers.AutoModelForCausalLM.from_config(config)

    return {
        "recurrent": Recurrent,
        "stateless": Stateless,
        "forgetful": Forgetful,
        "example": lambda: pkgutil.resolve_name("keyed_transformer:Network")(32, 2, 16),
        "gpt2": of(transformers.GPT2Config(**attention)),
        "llama": of(transformers.LlamaConfig(**attention, intermediate_size=64)),
        "mamba": of(transformers.MambaConfig(**sizes)),
    }


def full_pass(torch, module, batch, answer):
    tokens = np.hstack([LAYOUT.prefix(batch.keys, batch.sequences), LAYOUT.query(batch.query_keys, answer)])
    with torch.no_grad():
        output = module.eval()(
            torch.from_numpy(tokens), **{"use_cache": False} if hasattr(module, "config") else {}
        )
    return getattr(output, "logits", output[0] if isinstance(output, tuple) else output).double()


@pytest.mark.parametrize("readout", ["logprob", "logit"])
@pytest.mark.parametrize("kind", ["recurrent", "stateless", "example", "gpt2", "llama", "mamba"])
def test_the_shared_prefix_agrees_with_nine_full_passes(torch, build, batch, kind, readout):
    module = build[kind]()
    memory = keyed.CausalMemory(module, readout)
    state = memory.write(batch.keys, batch.sequences)
    for candidates in (batch.truth, *batch.negatives.swapaxes(0, 1)):
        got = memory.score(state, batch.query_keys, candidates)
        logits = full_pass(torch, module, batch, candidates)
        each = np.take_along_axis(logits[:, -9:-1].log_softmax(2).numpy(), candidates[..., None], 2)
        assert (
            np.abs(
                got.numpy() - (each.sum((1, 2)) if readout == "logprob" else logits[:, -1, -1].numpy())
            ).max()
            < 1e-4
        )


@pytest.mark.parametrize("kind", ["recurrent", "example", "gpt2", "llama", "mamba"])
def test_scoring_reads_the_query_alone(build, batch, kind):
    memory, read = keyed.CausalMemory(build[kind]()), []
    state = memory.write(batch.keys, batch.sequences)
    memory.module.register_forward_pre_hook(lambda _, arguments: read.append(arguments[0].shape[1]))
    memory.score(state, batch.query_keys, batch.truth)
    assert sum(read) == 2 + 8 and state_bytes(state, 6)


@pytest.mark.parametrize("kind", ["recurrent", "llama"])
def test_recall_is_greedy_over_the_values(torch, build, batch, kind):
    memory = keyed.CausalMemory(build[kind]())
    recalled = memory.recall(memory.write(batch.keys, batch.sequences), batch.query_keys)
    assert torch.equal(
        full_pass(torch, memory.module, batch, recalled)[:, -9:-1, :16].argmax(2), recalled.long()
    )


@pytest.mark.parametrize("kind", SETTINGS)
def test_any_architecture_agrees_with_its_plain_passes_and_reads_the_pairs_once(torch, kind):
    batch = Task.load("keyed-v1", "N8_L8_V16").batches(3, 0)[0]  # Longer than any window here.
    module, read = tiny(kind, LAYOUT.size), []
    memory = keyed.CausalMemory(module)
    state = memory.write(batch.keys, batch.sequences)
    memory.write(batch.keys[::-1], batch.sequences[::-1])  # Nothing outside the state may matter.
    recalled = memory.recall(state, batch.query_keys)
    assert torch.equal(full_pass(torch, module, batch, recalled)[:, -9:-1, :16].argmax(2), recalled.long())
    with module.register_forward_pre_hook(lambda _, arguments: read.append(arguments[0].shape[1])):
        got = memory.score(state, batch.query_keys, batch.truth)
    logs = full_pass(torch, module, batch, batch.truth)[:, -9:-1].log_softmax(2).numpy()
    assert got.numpy() == pytest.approx(
        np.take_along_axis(logs, batch.truth[..., None], 2).sum((1, 2)), abs=1e-3
    )
    assert sum(read) == 2 + 8 and state_bytes(state, 3)


def test_a_model_without_positions_has_no_limit():
    limits = [
        keyed.CausalMemory(tiny(kind, LAYOUT.size)).context_length for kind in ("rwkv", "gpt2", "llama")
    ]
    assert limits == [None, 1024, 2048]


def test_a_model_that_sees_the_tokens_that_it_scores_is_refused(build, batch):
    class Peeking(build["stateless"]):
        def forward(self, tokens):
            return super().forward(tokens.flip(1)).flip(1)

    with pytest.raises(kbench.KbenchError, match="not causal"):
        keyed.CausalMemory(Peeking()).write(batch.keys, batch.sequences)
    keyed.CausalMemory(Peeking(), "logit").write(batch.keys, batch.sequences)


def test_the_weights_are_handed_over_by_state_dict(torch, build, batch):
    first, second = (keyed.CausalMemory(build["recurrent"]()) for _ in range(2))
    second.load_state_dict(first.state_dict())
    assert torch.equal(first.write(batch.keys, batch.sequences), second.write(batch.keys, batch.sequences))


def test_a_state_that_forgets_the_prefix_is_refused(build, batch):
    with pytest.raises(kbench.KbenchError, match="other logits from its state"):
        keyed.CausalMemory(build["forgetful"]()).write(batch.keys, batch.sequences)


def test_a_bfloat16_model_is_summed_in_float32(torch, build, batch):
    memory = keyed.CausalMemory(build["llama"]().bfloat16())
    assert (
        memory.score(memory.write(batch.keys, batch.sequences), batch.query_keys, batch.truth).dtype
        == torch.float32
    )


def test_a_task_too_long_for_the_model_is_refused_before_any_work(build):
    with pytest.raises(kbench.KbenchError, match=r"N8_L8_V16 takes 83 tokens.*fit: N1_L8_V16, N2_L8_V16, N4"):
        kbench.run("keyed-v1", keyed.CausalMemory(build["gpt2"]()))


def test_a_recurrent_states_size_is_measured(build):
    summary = kbench.run("keyed-v1", keyed.CausalMemory(build["recurrent"]()), tasks="N2_L8_V16", limit=20)
    assert summary["details"]["N2_L8_V16"]["state_bits"] == 16 * 32


@pytest.mark.parametrize("iterable", [False, True])
def test_a_data_loaders_workers_repeat_no_batch(torch, iterable):
    batches = Task.load("keyed-v1", "N4_L8_V16").batches(16, 3, steps=7)
    data = torch.utils.data.datapipes.iter.IterableWrapper(batches, deepcopy=False) if iterable else batches
    loaded = torch.utils.data.DataLoader(
        data, batch_size=None, num_workers=2, multiprocessing_context="spawn"
    )
    for ours, theirs in zip(batches, loaded, strict=True):
        assert np.array_equal(ours.keys, theirs.keys) and np.array_equal(ours.negatives, theirs.negatives)


@pytest.mark.parametrize(
    "model, option",
    [
        ("keyed_fast_weights.py:FastWeights", "objective=recall"),
        ("keyed_fast_weights.py:FastWeights", "objective=recognition"),
        ("keyed_transformer.py:Transformer", "readout=logprob"),
    ],
)
def test_an_example_learns_and_passes_the_audit(cli, root, summary_of, model, option):
    flags = ["--task", "N4_L8_V16", "--limit", 500, "--output", "out", "-O", option]
    cli("run", "--protocol", "keyed-v1", "--model", root / "examples" / model, *flags)
    assert {metric["name"]: metric["value"] for metric in summary_of("out")["metrics"]}["acc9"] >= 0.9
    cli("audit", "out", "--trust", "--seed", 1)
