import gzip
import hashlib
import http.server
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kbench.core import progress, sources
from kbench.core.errors import KbenchError
from kbench.core.protocol import Protocol
from kbench.core.sources import cache_home, local_path, pin_sources, source_path

CONTENT = b"text,label\n" + b"a row,a label\n" * 20_000
PIN = hashlib.sha256(CONTENT).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        mode = self.server.mode
        body = {"other": CONTENT.upper(), "gzip": gzip.compress(CONTENT)}.get(mode, CONTENT)
        self.send_response(404 if mode == "missing" else 200)
        if mode != "cut-unsized":
            self.send_header("Content-Length", str(len(body)))
        if mode == "gzip":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(body[:100_000] if mode.startswith("cut") else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.mode, running.requests = "whole", []
        running.url = f"http://127.0.0.1:{running.server_port}/rows.csv"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def protocol(origin="p/mine.json", **source):
    document = {"name": "mine", "version": 1, "tasks": [{"name": "t", "data_sha256": "0" * 64}]}
    return Protocol({**document, "sources": {"rows": {"path": "set/rows.csv", **source}}}, Path(origin))


def save(path, content=CONTENT):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path)


def downloaded():
    return [path for path in cache_home().rglob("*") if path.is_file() and path.name != ".lock"]


@pytest.mark.parametrize("mode", ["whole", "gzip"])
@pytest.mark.parametrize("pin", [{"sha256": PIN}, {}])
def test_a_source_is_downloaded_once(server, pin, mode):
    server.mode, mine = mode, protocol(url=server.url, **pin)
    assert local_path(mine, "rows", None) is None
    with ThreadPoolExecutor(3) as pool:
        [path] = set(pool.map(lambda _: source_path(mine, "rows", None), range(3)))
    assert (path.read_bytes(), path.name, downloaded()) == (CONTENT, "rows.csv", [path])
    assert server.requests == ["/rows.csv"]


def test_a_long_download_reports_progress(server, monkeypatch, caplog):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    monkeypatch.setattr(progress, "log", logging.getLogger("watched"))
    with caplog.at_level(logging.INFO, "watched"):
        source_path(protocol(url=server.url), "rows", None)
    assert "rows.csv: 0.1 of 0.3 MB downloaded" in caplog.text


@pytest.mark.parametrize(
    ("mode", "pin", "cause"),
    [
        ("other", {"sha256": PIN}, f"but {PIN} is pinned"),
        ("cut", {"sha256": PIN}, "cut short"),
        ("cut", {}, "cut short"),
        ("cut-unsized", {"sha256": PIN}, "what came has SHA-256"),
        ("missing", {}, "answered 404"),
    ],
)
def test_a_bad_download_keeps_nothing_and_says_which_file_to_put_where(server, mode, pin, cause):
    server.mode, mine = mode, protocol(url=server.url, **pin)
    with pytest.raises(KbenchError, match=cause) as caught:
        source_path(mine, "rows", None)
    assert server.url in str(caught.value)
    assert "DIR/set/rows.csv, for --data-dir DIR" in str(caught.value)
    assert downloaded() == []
    server.mode = "whole"
    assert source_path(mine, "rows", None).read_bytes() == CONTENT


def test_no_network_names_the_place_in_the_data_folder(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(sources, "TIMEOUT_SECONDS", 1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}/rows.csv"
        with pytest.raises(KbenchError, match="no connection") as caught:
            source_path(protocol(url=url), "rows", Path("data"))
    assert str(Path("data/set/rows.csv")) in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("place", ["data/set/rows.csv", "data/rows.csv", "p/set/rows.csv", "set/rows.csv"])
def test_a_file_on_disk_needs_no_network(server, place):
    assert save(place) == source_path(protocol(url=server.url, sha256=PIN), "rows", Path("data"))
    assert server.requests == []


def test_a_users_own_file_wins_over_a_namesake_in_the_data_folder():
    save("data/set/rows.csv", b"another")
    assert save("p/set/rows.csv") == source_path(protocol(), "rows", Path("data"))


def test_a_wrong_file_in_the_data_folder_is_refused_and_left_alone(server):
    path = save("data/set/rows.csv", b"edited")
    with pytest.raises(KbenchError, match=f"pins {PIN}. Replace it with {server.url}"):
        source_path(protocol(url=server.url, sha256=PIN), "rows", Path("data"))
    assert (path.read_bytes(), server.requests) == (b"edited", [])


def test_a_corrupt_download_and_the_remains_of_a_killed_one_are_replaced(server):
    mine = protocol(url=server.url, sha256=PIN)
    path = save(source_path(mine, "rows", None), b"rot")
    save(path.with_name(".killed.partial"))
    assert source_path(mine, "rows", None).read_bytes() == CONTENT
    assert downloaded() == [path]


@pytest.mark.parametrize("path", ["../../../out.csv", "..", "x" * 5000])
def test_a_download_stays_in_the_cache_whatever_its_path(server, path):
    found = source_path(protocol(url=server.url, path=path), "rows", None)
    assert found.resolve().parents[1] == cache_home().resolve() / "data"


def test_a_missing_file_without_an_address_is_named():
    with pytest.raises(KbenchError, match=r"sources\.rows: set/rows\.csv is not beside the protocol"):
        source_path(protocol(), "rows", None)


@pytest.mark.parametrize(
    ("target", "path"), [("p/v2.json", "set/rows.csv"), ("q/v2.json", "../p/set/rows.csv")]
)
def test_freezing_hashes_own_files_anew_and_they_are_found_from_the_target(target, path):
    save("p/set/rows.csv")
    Path(target).parent.mkdir(exist_ok=True)
    stale = protocol(sha256="1" * 64)
    pinned = pin_sources(stale, Path(target), None)
    assert pinned.sources["rows"] == {"path": path, "sha256": PIN}
    assert pinned.document["tasks"] == [{"name": "t"}]
    assert source_path(pinned, "rows", None).read_bytes() == CONTENT
    with pytest.raises(KbenchError, match="protocol freeze"):
        source_path(stale, "rows", None)


def test_freezing_finds_own_files_from_a_folder_that_is_not_yet_there():
    save("p/set/rows.csv")
    assert source_path(pin_sources(protocol(), Path("new/v2.json"), None), "rows", None).is_file()


def test_freezing_downloads_only_where_allowed_and_never_changes_a_published_checksum(server):
    target, published = Path("v2.json"), protocol(url=server.url, sha256="1" * 64)
    assert pin_sources(published, target, None).sources == published.sources
    assert "sha256" not in pin_sources(protocol(url=server.url), target, None, download=False).sources["rows"]
    assert server.requests == []
    pinned = pin_sources(protocol(url=server.url), target, None)
    assert pinned.sources["rows"]["sha256"] == PIN
    assert source_path(pinned, "rows", None).read_bytes() == CONTENT
    assert len(server.requests) == 1
