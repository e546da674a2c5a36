"""The training loop and its checkpoints.

A step depends only on the seed, the weights, the optimiser and the `Position`, so a checkpoint of these
resumes bit for bit.
"""

from __future__ import annotations

import copy
import json
import math
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from kbench.core import seeds
from kbench.core.errors import DivergedError, KbenchError
from kbench.core.files import sha256
from kbench.core.protocol import Protocol
from kbench.core.provenance import code_sha256
from kbench.core.suite import Job
from kbench.models.client import Client
from kbench.models.weights import Curves, Stage, Weights
from kbench.nn import check_mixer
from kbench.suites.keyed import items, model, scoring
from kbench.suites.keyed.items import Samples
from kbench.suites.keyed.protocol import Chunk, Mix, Shape
from kbench.suites.keyed.training.network import Network, naming_faults
from kbench.suites.keyed.training.recipe import FINAL, Budget, Stages
from kbench.suites.keyed.training.stream import Split

FORMAT_VERSION = 1
LOSS_STEPS = 50  # A point of the loss curve is the mean over this many.
DIVERGED = 10  # Times the loss of guessing, in such a mean.
PASS_TOKENS = 2**14  # A larger batch takes several passes, which bounds the memory.
TRIAL_STEPS = 24  # For an estimate of the time.


@dataclass
class Position:
    """All of a checkpoint that is not a tensor."""

    steps: int = 0
    tokens: int = 0
    stage: int = 0
    follows: str | None = None
    rows: dict[str, int] = field(default_factory=dict)  # Samples taken from each train split.
    # Of this stage alone:
    first_step: int = 0
    first_token: int = 0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)  # Since the curve's last point.
    curves: dict[str, list[list[float]]] = field(default_factory=dict)
    code_sha256: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Questions:
    """A step's tokens."""

    prefix: np.ndarray  # int64[S, P]
    queries: np.ndarray  # int64[S, Q, 2 + L]
    labels: np.ndarray | None  # float32[S, Q] for recognition: 1 where the candidate is the truth.

    @property
    def tokens(self) -> int:
        """Those that are read. Recall predicts a question's last token, and does not read it."""
        return self.prefix.size + self.queries[..., self.labels is None :].size


class Loop(ABC):
    """Trains a module of its own, so the network's stays as it is until weights are loaded into it."""

    def __init__(self, network: Network, job: Job, checkpoint: bytes | None) -> None:
        self.network, self.job, self.training = copy.copy(network), job, network.training
        self.module = self.network.module = network.initial_module()
        self.network.trained = True
        with naming_faults():
            check_mixer(self.module, self.training.max_parameters)
        self.parameters = [p for p in self.module.parameters() if p.requires_grad]
        decayed = {id(p) for p in self.parameters if p.ndim > 1} - {id(self.module.embedding.weight)}
        groups = [
            {"params": [p for p in self.parameters if (id(p) in decayed) == decays], "weight_decay": rate}
            for decays, rate in ((True, self.training.weight_decay), (False, 0.0))
        ]
        first, second = map(float, self.training.betas)
        self.optimizer = torch.optim.AdamW(groups, network.lr, (first, second), fused=True)
        self.at = self._load(checkpoint) if checkpoint else Position()
        self.splits: dict[tuple[int, str], Split] = {}
        self.module.train()

    @property
    def steps(self) -> int:
        return self.at.steps

    @property
    def follows(self) -> str | None:
        return self.at.follows

    @property
    def curves(self) -> Curves:
        return self.at.curves

    @property
    def model(self) -> Network:
        return self.network

    @property
    @abstractmethod
    def stage(self) -> str | None: ...

    @abstractmethod
    def questions(self) -> Questions:
        """Those of the next step."""

    @abstractmethod
    def _rate(self) -> float:
        """The next step's share of the learning rate."""

    @abstractmethod
    def _ends_stage(self, tokens_before: int) -> bool:
        """After a step: check on validation if it is time, and say whether the stage is over."""

    def step(self) -> Weights | None:
        at, begun, before = self.at, time.perf_counter(), self.at.tokens
        if code_sha256() not in at.code_sha256:
            at.code_sha256.append(code_sha256())
        questions = self.questions()
        with self._own_settings():
            at.losses.append(self._update(questions))
            at.steps, at.tokens = at.steps + 1, at.tokens + questions.tokens
            name = self._shape(questions).name
            at.rows[name] = at.rows.get(name, 0) + len(questions.prefix)
            if len(at.losses) == LOSS_STEPS:
                self._record_loss()
            ended = self._ends_stage(before)
        at.seconds += time.perf_counter() - begun
        return self._end_stage() if ended else None

    def _token_seconds(self) -> float:
        """Of the next step, taken twice, since the first may compile kernels."""
        questions = self.questions()
        with self._own_settings():
            self._update(questions)
            begun = time.process_time()
            self._update(questions)
        self.at.steps += 1
        return (time.process_time() - begun) / questions.tokens

    @contextmanager
    def _own_settings(self) -> Iterator[None]:
        """A seed for this step's dropout, if the mixer has any, and no denormals, which are slow."""
        seed, flushed = self._bits("dropout").random_raw(), sys.float_info.min / 2 == 0
        outer = torch.get_rng_state()
        (torch.default_generator.manual_seed if self.network.device.type == "cpu" else torch.manual_seed)(
            seed
        )
        torch.set_flush_denormal(True)
        try:
            with torch.enable_grad():
                yield
        finally:
            torch.set_flush_denormal(flushed)
            torch.set_rng_state(outer)

    def _update(self, questions: Questions) -> float:
        size, total = len(questions.prefix), 0.0
        rows = -(-size // -(-questions.tokens // PASS_TOKENS))
        self.optimizer.zero_grad()
        for start in range(0, size, rows):
            loss = self._loss(questions, slice(start, start + rows)) * (min(rows, size - start) / size)
            torch.autograd.backward(loss)
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.training.clip_norm, foreach=True).item()
        if not math.isfinite(total + norm):
            raise self._diverged(f"the loss is {total:.3g}, and the gradient's norm {norm:.3g}")
        for group in self.optimizer.param_groups:
            group["lr"] = self.network.lr * self._rate()
        self.optimizer.step()
        return total

    def _loss(self, questions: Questions, rows: slice) -> Tensor:
        module, tensor = self.module, self.network.tensor
        prefix, queries = tensor(questions.prefix[rows]), tensor(questions.queries[rows])
        whole = torch.cat([prefix, queries[:, 0]], 1) if queries.shape[1] == 1 else None
        if questions.labels is None:
            if whole is None:
                return module.every_key_loss(prefix, queries, self.training.length)
            return module.loss(whole, self.training.length)
        if whole is None:
            logits = module.recognition_logit(queries.flatten(0, 1), module.read(prefix))
        else:
            logits = module.recognition_logit(whole)
        labels = tensor(questions.labels[rows]).flatten()
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)

    def _diverged(self, cause: str) -> DivergedError:
        return DivergedError(
            f"Training diverged by step {self.at.steps + 1:,}, with lr={self.network.lr:g}: {cause}. "
            "Try a lower -O lr."
        )

    # Samples.

    def _bits(self, purpose: str) -> np.random.PCG64:
        return seeds.stream(self.network.seed, f"keyed training {purpose}", str(self.at.steps))

    def shape(self, n_items: int) -> Shape:
        return Shape(n_items, self.training.length, self.training.vocabulary, self.training.key_space)

    def _shape(self, questions: Questions) -> Shape:
        return self.shape(questions.prefix.shape[1] // (self.training.length + 1))

    def _split(self, n_items: int, name: str) -> Split:
        """Always of the protocol's own seed, so that --seed scores the same weights on other samples."""
        if (n_items, name) not in self.splits:
            protocol, shape = self.job.protocol, self.shape(n_items)
            if task := next((task for task in protocol.tasks if Shape.of(protocol, task) == shape), None):
                job = Job(protocol, task, protocol.seed, name, data_dir=self.job.data_dir)
            else:  # A variant may train on an N that it does not score.
                own = {"name": shape.name, "n_items": n_items, "length": shape.length}
                alone = Protocol({**protocol.document, "tasks": [own]}, protocol.origin)
                job = Job(alone, shape.name, protocol.seed, name)
            self.splits[n_items, name] = Split.of(job)
        return self.splits[n_items, name]

    def _questions(self, n_items: int, size: int, every_key: bool) -> Questions:
        shape, layout = self.shape(n_items), self.network.layout
        stored = self._split(n_items, "train").rows(self.network.seed, self.at.rows.get(shape.name, 0), size)
        asked, labels = stored, None
        if every_key:
            queries = np.tile(np.arange(n_items, dtype=np.uint16), size)
            asked = replace(stored[np.arange(size).repeat(n_items)], query=queries)
        candidates = asked.truth()
        if self.network.objective == "recognition":
            candidates, labels = _candidates(np.random.Generator(self._bits("candidates")), shape, asked)
            labels = labels.reshape(size, -1)
        tokens = layout.query(asked.query_keys(), candidates).reshape(size, -1, 2 + shape.length)
        return Questions(layout.prefix(stored.keys, stored.sequences), tokens, labels)

    # Curves.

    def _record(self, name: str, value: float) -> None:
        self.at.curves.setdefault(name, []).append([self.at.steps, self.at.tokens, round(value, 6)])

    def _record_loss(self) -> None:
        mean, self.at.losses = sum(self.at.losses) / len(self.at.losses), []
        guessing = math.log(self.training.vocabulary if self.network.objective == "recall" else 2)
        if mean > DIVERGED * guessing:
            raise self._diverged(f"the loss is {mean:.3g}, where guessing gives {guessing:.3g}")
        self._record("loss", mean)

    def _validate(self, n_items: int, suffix: str = "") -> float:
        """The objective's metric on the first validation samples, as a run would score them."""
        shape, client = self.shape(n_items), Client(self.network)
        samples = self._split(n_items, "validation").chunk(0)[: self.training.check_samples]
        size, recall = model.batch_size(client, shape), self.network.objective == "recall"
        self.module.eval()
        try:
            if recall:
                parts = (samples[start : start + size] for start in range(0, len(samples), size))
                tokens = [
                    model.recalled(client, model.written(client, p), p, shape, shape.name, 0) for p in parts
                ]
                value = float((np.concatenate(tokens) == samples.truth()).all(1).mean())
            else:
                chunk = Chunk(shape, self.job.protocol.seed, "validation", 0, len(samples))
                marks = scoring.mark(samples, model.ask(client, shape.name, chunk, samples, size), "00")
                value = scoring.outcomes(shape, marks)["acc9"].mean
        except KbenchError as error:  # The mixer passed its check, so only outputs that are NaN are left.
            raise self._diverged(str(error).rstrip(".")) from None
        self.module.train()
        self._record(("recall_exact" if recall else "acc9") + suffix, value)
        return value

    # Weights and checkpoints.

    def _end_stage(self) -> Weights:
        at, name, dtype = self.at, self.stage, getattr(torch, self.training.weights)
        assert name
        if at.losses:
            self._record_loss()
        own = self.module.state_dict()
        tensors = {key: x.to(dtype) if x.is_floating_point() else x for key, x in own.items()}
        if any((own[key].isfinite() != x.isfinite()).any() for key, x in tensors.items()):
            raise self._diverged(f"some weights are too large for {self.training.weights}")
        content = _saved(tensors, {"format": "pt"})
        stage = Stage(
            name,
            at.stage,
            sha256(content),
            at.follows,
            self.module.count_parameters(),
            round(at.seconds, 3),
            at.code_sha256,
            at.steps - at.first_step,
            at.tokens - at.first_token,
            at.curves,
        )
        self.at = Position(at.steps, at.tokens, at.stage + 1, stage.sha256, {}, at.steps, at.tokens)
        self.splits.clear()
        return Weights(stage, content)

    def checkpoint(self) -> bytes:
        tensors = {f"module.{key}": x for key, x in self.module.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{key}": x for key, x in moments.items()}
        position = json.dumps({"format_version": FORMAT_VERSION, **vars(self.at)}).encode()
        return _saved({**tensors, "position": torch.frombuffer(bytearray(position), dtype=torch.uint8)})

    def _load(self, checkpoint: bytes) -> Position:
        tensors = safetensors.torch.load(checkpoint)
        position = json.loads(tensors.pop("position").numpy().tobytes())
        if position.pop("format_version") != FORMAT_VERSION:
            raise KbenchError("The checkpoint is from a newer kbench. Upgrade to go on from it.")
        weights, moments = {}, dict[int, dict[str, Tensor]]()
        for name, tensor in tensors.items():
            owner, _, key = name.partition(".")
            if owner == "module":
                weights[key] = tensor
            else:
                index, _, key = key.partition(".")
                moments.setdefault(int(index), {})[key] = tensor.clone()
        self.module.load_state_dict(weights)
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        return Position(**position)


class BudgetLoop(Loop):
    training: Budget

    @property
    def stage(self) -> str | None:
        return None if self.at.stage else FINAL

    @property
    def progress(self) -> tuple[int, int, str]:
        return self.at.tokens, self.training.tokens, "tokens"

    def seconds_left(self, stages: Collection[str]) -> float:
        done, share = self.at.tokens, (self.training.tokens - self.at.tokens) // TRIAL_STEPS
        seconds = 0.0
        for i in range(TRIAL_STEPS):
            self.at.tokens = done + i * share + share // 2
            seconds += share * self._token_seconds()
        return seconds

    def _n_items(self) -> int:
        return self.training.n_items(self.at.tokens, ((self._bits("N").random_raw(2) >> 11) / 2**53).tolist())

    def questions(self) -> Questions:
        n_items = self._n_items()
        return self._questions(n_items, self.training.samples(n_items), every_key=True)

    def _rate(self) -> float:
        return self.training.warmup(self.at.steps) * self.training.decay(self.at.tokens)

    def _ends_stage(self, tokens_before: int) -> bool:
        budget, tokens = self.training, self.at.tokens
        next_step = budget.step_tokens(self._n_items(), self.network.objective)
        ended = tokens + next_step > budget.tokens
        if ended or tokens * budget.checks // budget.tokens > tokens_before * budget.checks // budget.tokens:
            for n_items in budget.items:
                self._validate(n_items, f" N{n_items}")
        return ended


class StagesLoop(Loop):
    training: Stages

    @property
    def stage(self) -> str | None:
        stages = self.training.stages
        return self.shape(stages[self.at.stage]).name if self.at.stage < len(stages) else None

    @property
    def progress(self) -> tuple[int, int, str]:
        return self.at.steps - self.at.first_step, self.training.max_steps, "steps"

    def seconds_left(self, stages: Collection[str]) -> float:
        wanted, seconds = set(stages), 0.0
        while wanted and (name := self.stage):
            done, most, _ = self.progress
            seconds += (most - done) * self.questions().tokens * self._token_seconds()
            self.at.stage, self.at.first_step = self.at.stage + 1, self.at.steps
            wanted.discard(name)
        return seconds

    def questions(self) -> Questions:
        return self._questions(self.training.stages[self.at.stage], self.training.batch_size, every_key=False)

    def _rate(self) -> float:
        return self.training.warmup(self.at.steps)

    def _ends_stage(self, tokens_before: int) -> bool:
        stages, steps = self.training, self.progress[0]
        if steps % stages.check_every and steps < stages.max_steps:
            return False
        return self._validate(stages.stages[self.at.stage]) >= stages.threshold or steps == stages.max_steps


def loop_for(network: Network, job: Job, checkpoint: bytes | None = None) -> BudgetLoop | StagesLoop:
    return (BudgetLoop if isinstance(network.training, Budget) else StagesLoop)(network, job, checkpoint)


def _candidates(rng: np.random.Generator, shape: Shape, asked: Samples) -> tuple[np.ndarray, np.ndarray]:
    """uint8[S, L] and their labels: half are the truth, a quarter an edit, a quarter another key's."""
    negatives = items.with_negatives(rng, shape, asked, Mix(1, 1, 0).within(shape)).candidates
    assert negatives is not None
    truth, kinds = asked.truth()[:, None], rng.bit_generator.random_raw(len(asked)) >> 62
    return np.hstack([truth, truth, negatives])[np.arange(len(asked)), kinds], (kinds < 2).astype(np.float32)


def _saved(tensors: Mapping[str, Tensor], metadata: dict[str, Any] | None = None) -> bytes:
    # Copies, since safetensors refuses tensors that share their memory.
    return safetensors.torch.save({k: x.cpu().contiguous().clone() for k, x in tensors.items()}, metadata)
