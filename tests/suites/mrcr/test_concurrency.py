"""A server is sent several questions at once."""

import threading
from collections import Counter
from pathlib import Path

import kbench
from kbench.suites.mrcr.baselines import RandomNeedle
from kbench.suites.mrcr.prompts import parse_last_request


class Watcher:
    """Answers as random-needle, and notes what else was in flight. The first `gate` wait for each other."""

    def __init__(self, server, gate=1):
        self.server, self.lock, self.gate = server, threading.Lock(), threading.Barrier(gate, timeout=20)
        self.flying, self.answered, self.too_early, self.peak, self.count = Counter(), set(), 0, 0, 0
        server.reply = self

    def __call__(self, body):
        prompt = body["messages"][0]["content"]
        transcript = prompt[: parse_last_request(prompt).start]
        with self.lock:
            self.too_early += bool(self.flying[transcript]) and transcript not in self.answered
            self.flying[transcript] += 1
            self.peak, self.count = max(self.peak, self.flying.total()), self.count + 1
            gated = self.count <= self.gate.parties
        if gated:
            self.gate.wait()
        with self.lock:
            self.flying[transcript] -= 1
            self.answered.add(transcript)
        return self.server.chat(*RandomNeedle().generate([prompt], 0), completion_tokens=7)


def run(path, server, output, **options):
    return kbench.run(
        path, "openai:m", options={"base_url": server.url, **options}, output=output, cache=False
    )


def test_questions_fly_across_transcripts_and_tasks_and_each_transcripts_first_goes_ahead(
    cli, variant, scripted_server
):
    path = variant({"name": "a"}, {"name": "b"})  # Four transcripts of four questions.
    watcher = Watcher(scripted_server, gate=3)
    together = run(path, scripted_server, "together", concurrency=3)
    assert (watcher.peak, watcher.too_early, watcher.count) == (3, 0, 16)
    watcher = Watcher(scripted_server)
    alone = run(path, scripted_server, "alone", concurrency=1)
    assert watcher.peak == 1
    assert together["metrics"] == alone["metrics"] and 0.5 <= alone["metrics"][0]["value"] < 0.6
    assert together["usage"] == alone["usage"] and alone["usage"]["completion_tokens"] == 7 * 16
    cli("verify", "together")


def test_one_transcripts_later_questions_fly_together(variant, scripted_server):
    later = threading.Barrier(3, timeout=20)
    scripted_server.reply = lambda body: (
        len(scripted_server.requests) > 1 and later.wait(),
        scripted_server.chat("x"),
    )[1]
    run(variant({"transcripts": 1}), scripted_server, "run", concurrency=8, retries=0)
    assert len(scripted_server.requests) == 4 and not later.broken


def test_answers_in_flight_are_kept_when_one_fails_and_only_the_rest_is_asked(cli, variant, scripted_server):
    server, arrivals = scripted_server, iter(range(1000))
    server.reply = lambda body: server.raw(500) if next(arrivals) == 5 else server.chat("x")
    model = ["--model", "openai:m", "-O", f"base_url={server.url}", "-O", "retries=0"]
    command = ["run", "--protocol", variant({"transcripts": 4}), *model, "--no-cache", "--output", "run"]
    cli(*command, status=2)
    assert len(list(Path("run/outputs/t").iterdir())) == len(server.requests) - 1
    assert not Path("run/summary.json").exists()
    cli(*command)
    assert len(server.requests) == 17


def test_a_users_own_model_is_called_by_the_main_thread_alone(variant):
    class Own:
        concurrency = 8

        def generate(self, prompts, max_tokens):
            threads.add(threading.current_thread())
            return [""]

    threads = set()
    kbench.run(variant(), Own())
    assert threads == {threading.main_thread()}
