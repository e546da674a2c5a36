"""`hf:` beside `lm-eval:hf` on keyed-text-v1 at N = 64: gpt2 in float32, on the same samples and threads.

Only recognition is timed, since `lm-eval:hf` generates as `hf:` does. lm-eval gets its better batch size.
"""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kbench.core.protocol import Job, load_protocol
from kbench.models.backends.hf import HuggingFaceModel
from kbench.models.backends.lm_eval import HarnessModel
from kbench.models.client import Client
from kbench.suites.keyed import text
from kbench.suites.keyed.protocol import Shape
from timing import Measurement, seconds

MODEL, TASK, SAMPLES = "openai-community/gpt2", "N64_L8_V16", 1
BATCH_SIZES = (1, 9)


def measure(scratch: Path) -> Iterator[Measurement]:
    protocol = load_protocol("keyed-text-v1")
    job = Job(protocol, TASK, protocol.seed, limit=SAMPLES)
    samples = protocol.suite.plan(job).units[0].items[1]
    prompts = text.Form(job.settings["prompt"], Shape.of(protocol, TASK)).prompts(samples)
    nine = np.concatenate([samples.truth()[:, None], samples.candidates], axis=1)
    pairs = [
        [(prompt, text.spelt(values)) for values in own] for prompt, own in zip(prompts, nine, strict=True)
    ]
    scores: list[list[list[float]]] = []

    def timed(model: object) -> float:
        client = Client(model)
        client.loglikelihood(job, [[("Warm", " up.")]], [0])
        ask = functools.partial(client.loglikelihood, job, pairs, range(SAMPLES))
        return seconds(lambda: scores.append(ask()))

    own = timed(HuggingFaceModel(MODEL, device="cpu"))
    best = min(timed(HarnessModel("hf", pretrained=MODEL, device="cpu", batch_size=n)) for n in BATCH_SIZES)
    yield Measurement(f"{TASK}: hf:, for one sample's nine candidates", own / SAMPLES, "s")
    yield Measurement("  lm-eval:hf over hf:", best / own, "x", at_least=5)
    yield Measurement(
        "  largest difference in a score", np.ptp(scores, axis=0).max() * 1e3, "/ 1,000", at_most=1
    )
