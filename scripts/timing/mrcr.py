"""MRCR: generation is linear, long prompts fit in memory, a server is kept busy, and hf: reuses a prefix."""

import json
import statistics
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from kbench.core.protocol import load_protocol
from kbench.core.suite import Job
from kbench.core.summary import read_summary
from kbench.models.backends.hf import HuggingFaceModel
from kbench.models.client import Client
from kbench.suites.mrcr import items, prompts
from kbench.suites.mrcr.baselines import RandomNeedle
from kbench.suites.mrcr.generator import Generator
from timing import Measurement, kbench, seconds

SYNTH = "mrcr-synth-v1"
MEGABYTES = 1000
CELL_BYTES, ROWS = 40_000_000, 50


def measure(scratch: Path) -> Iterator[Measurement]:
    yield from generation()
    yield from longest_task(scratch)
    yield from large_file(scratch)
    yield from concurrency(scratch)
    yield from prefix_reuse()


def generator(tokens: int, groups: int = 16) -> Generator:
    """For one transcript of this many tokens, give or take a turn."""
    protocol = load_protocol(SYNTH).unpinned()
    protocol.document["tasks"][-1].update(tokens=[tokens - 1000, tokens + 1000], transcripts=1, groups=groups)
    return Generator(Job(protocol, protocol.document["tasks"][-1]["name"], protocol.seed))


def generation() -> Iterator[Measurement]:
    short, long = (
        seconds(lambda made=made: made.transcript(0), 3) for made in map(generator, (2**20, 2**23))
    )
    yield Measurement("Generating a transcript of 8M tokens", long, "s")
    yield Measurement("  against one of 1M tokens", long / short, "x", at_most=10)


def longest_task(scratch: Path) -> Iterator[Measurement]:
    run = scratch / "longest"
    cost = kbench("run", "--protocol", SYNTH, "--task", "8needle_4M-8M", "--model", "oracle", "--output", run)
    yield Measurement("8needle_4M-8M with the oracle", cost.seconds, "s")
    yield Measurement("  peak memory", cost.megabytes, "MB", at_most=MEGABYTES)
    yield Measurement("  strict score", read_summary(run).metrics[0].value, "", at_least=1)
    stored = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    yield Measurement("  run folder, where one prompt is 25 MB or more", stored / 1e6, "MB", at_most=1)


def large_file(scratch: Path) -> Iterator[Measurement]:
    path = scratch / "large.csv"
    try:
        with path.open("wb") as file:
            file.write(b"queries,answer,prediction\n")
            for question, transcript, *_ in items.generate(generator(CELL_BYTES // 4, groups=ROWS // 2)):
                # One character past Latin-1, as real files have, doubles the size of a Python string.
                prompt = (transcript + question.ending).replace(
                    prompts.END_OF_EXAMPLE, f"’{prompts.END_OF_EXAMPLE}", 1
                )
                cells = (prompt, question.answer, question.answer)
                file.write(b",".join(b'"%s"' % cell.encode().replace(b'"', b'""') for cell in cells) + b"\n")
        yield Measurement("A CSV file with cells of 40 MB", path.stat().st_size / 1e9, "GB", at_least=2)
        models = {"oracle": [], "predictions": ["-O", f"file={path}", "-O", "tools=true"]}
        for model, options in models.items():
            cost = kbench("run", "--protocol", path, "--model", model, *options, "--output", scratch / model)
            yield Measurement(f"  scoring it with {model}", cost.seconds, "s")
            yield Measurement("    peak memory", cost.megabytes, "MB", at_most=MEGABYTES)
            yield Measurement(
                "    strict score", read_summary(scratch / model).metrics[0].value, "", at_least=1
            )
    finally:
        path.unlink(missing_ok=True)


class SlowServer(BaseHTTPRequestHandler):
    """Takes 100 ms to answer as random-needle does."""

    def do_POST(self) -> None:
        until = time.monotonic() + 0.1
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        [answer] = RandomNeedle().generate([request["messages"][0]["content"]], 0)
        reply = json.dumps({"choices": [{"message": {"content": answer}, "finish_reason": "stop"}]}).encode()
        time.sleep(max(0, until - time.monotonic()))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_: object) -> None:
        pass


def concurrency(scratch: Path) -> Iterator[Measurement]:
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowServer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        model = ["--model", "openai:mock", "-O", f"base_url=http://127.0.0.1:{server.server_port}/v1"]
        command = ["run", "--protocol", SYNTH, "--task", "*_4K-8K", *model]
        one, eight = (
            kbench(*command, "-O", f"concurrency={n}", "--output", run, "--cache", f"{run}-cache").seconds
            for n in (1, 8)
            for run in [scratch / f"at{n}"]
        )
        server.shutdown()
    same = read_summary(scratch / "at1").metrics == read_summary(scratch / "at8").metrics
    yield Measurement("384 questions to a server that takes 100 ms, at concurrency=8", eight, "s")
    yield Measurement("  faster than at concurrency=1 by", one / eight, "x", at_least=5)
    yield Measurement("  with the same scores", same, "", at_least=1)


def prefix_reuse() -> Iterator[Measurement]:
    protocol = load_protocol(SYNTH)
    job = Job(protocol, "2needle_4K-8K", protocol.seed)
    made = items.generate(Generator(job))
    asked = [transcript + question.ending for question, transcript, *_ in made if question.origin == 0]
    client = Client(HuggingFaceModel("HuggingFaceTB/SmolLM2-135M-Instruct"))
    client.generate(job, ["Load the weights."], 1)
    first, *later = (seconds(lambda prompt=prompt: client.generate(job, [prompt], 1)) for prompt in asked)
    yield Measurement("hf: SmolLM2-135M, first token of a 6K transcript's first question", first, "s")
    yield Measurement("  its later questions, at the median", statistics.median(later), "s")
    yield Measurement("  the slowest of them comes sooner by", first / max(later), "x", at_least=5)
