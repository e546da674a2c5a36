"""Asks a model as a suite does: through its client, which checks lengths and outputs."""

from types import SimpleNamespace

from kbench.models.client import Client

JOB = SimpleNamespace(task="task", batch_size=None)


def generate(model, prompts, max_tokens, cache=None):
    return Client(model, cache).generate(JOB, prompts, max_tokens)


def score(model, pairs, cache=None):
    return Client(model, cache).loglikelihood(JOB, [pairs], [0])[0]


def embed(model, texts, cache=None):
    return Client(model, cache).embed(JOB, texts, range(len(texts)))
