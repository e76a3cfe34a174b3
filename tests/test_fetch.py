"""Reading from a real S3 server, also through a relay that misbehaves as stores and networks do."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3fs
import torch
from made_shards import add_source, window

from wamkit.configs.data import LoaderSettings
from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.system import storage
from wamkit.data_prep.shards import ShardSet, fetch
from wamkit.data_prep.shards.verify import find_damage


class Relay(BaseHTTPRequestHandler):
    """Passes requests on, except that each of `server.faults` spoils one answer about a tar."""

    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path))
        fault = server.faults.pop(0) if server.faults and ".tar" in self.path else None
        if isinstance(fault, threading.Barrier):
            fault.wait(30)
        upstream = HTTPConnection(server.upstream)
        upstream.request(self.command, self.path, headers=dict(self.headers))
        answer = upstream.getresponse()
        status, headers, body = answer.status, dict(answer.getheaders()), answer.read()
        upstream.close()
        if fault == "hang up":
            return
        if fault == "slow down":
            status, headers, body = 503, {}, b"<Error><Code>SlowDown</Code></Error>"
        if fault in ("ends early", "short"):
            body = body[:100]
        if fault == "short":
            headers["Content-Length"] = "100"
        if fault == "flipped":
            body = body[:-1] + bytes([body[-1] ^ 1])
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def relay(s3, s3_server, monkeypatch):
    add_source(s3, "demos", [("a", 40)])
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 128)
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.upstream, server.faults, server.requests = s3_server.removeprefix("http://"), [], []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        # The libraries' own few quick tries would hide whether ours work.
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        server.shutdown()
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def opened(s3, tmp_path):
    return lambda **values: ShardSet(s3, reading=LoaderSettings(cache_dir=str(tmp_path), **values))


def is_right(shards, row):
    return torch.equal(shards.window(0, row)["latents"], window(0, 0, row, 40)["latents"])


def count(relay, word):
    return sum(word in path and method == "GET" for method, path in relay.requests)


def test_spoiled_answers_are_asked_for_again(relay, opened):
    shards = opened()
    rounds = [["ends early"], ["short"], ["flipped", "flipped"], ["hang up", "slow down", "slow down", "flipped"]]
    for row, faults in enumerate(rounds):
        relay.faults += faults
        assert is_right(shards, row) and relay.faults == []


def test_a_store_that_stays_down_stops_the_run(relay, opened, monkeypatch):
    monkeypatch.setenv("WAM_STORE_PATIENCE", "0.3")
    relay.faults += ["slow down"] * 100
    with pytest.raises(StoreUnavailable, match=r"cannot read s3://.*\.tar"):
        opened().window(0, 0)


def test_requests_are_concurrent(relay, opened):
    shards = opened(concurrency=24)
    relay.faults += [threading.Barrier(24)] * 24  # none is answered until all have come
    requests = [shards.fetcher.submit(shards.indexes[0].span("windows", row)) for row in range(24)]
    assert len({request.result(20) for request in requests}) == count(relay, ".tar") == 24


def test_the_index_is_fetched_on_first_read_and_once_a_node(relay, opened):
    ranks = [opened() for _ in range(4)]
    assert len(ranks[0].indexes[0].episodes) == 1 and count(relay, "windows.bin") == 0
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, ranks, range(4)))
    assert count(relay, "windows.bin") == 1


def test_the_cache_saves_requests_and_mends_itself(relay, opened):
    for _ in range(2):
        assert all(is_right(opened(cache_gb=1), row) for row in range(5))
    assert count(relay, ".tar") == 5
    shards = opened(cache_gb=1)
    for key in list(shards.fetcher._cache):
        shards.fetcher._cache.set(key, b"rotten")
    assert is_right(shards, 0) and count(relay, ".tar") == 6


def test_the_cache_is_bounded(s3, opened, tmp_path):
    add_source(s3, "demos", [("a", 1)])
    data = os.urandom(200_000)
    storage.write_bytes(f"{s3}/big", data)
    fetcher = opened(cache_gb=0.002).fetcher
    for offset in range(100):
        piece = data[offset : offset + 100_000]
        assert fetcher.read(fetch.ByteRange("big", offset, len(piece), fetch.zlib.crc32(piece))) == piece
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.val")) <= 2e6


def test_a_cache_folder_that_others_can_write_to_is_refused(s3, opened, tmp_path):
    add_source(s3, "demos", [("a", 1)])
    (tmp_path / f"wamkit-{os.getuid()}").mkdir()
    (tmp_path / f"wamkit-{os.getuid()}").chmod(0o777)
    with pytest.raises(UserError, match="open to other users"):
        opened().window(0, 0)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
@pytest.mark.parametrize("name", ["shards/", "text/", "windows.bin"])
def test_damage_stops_reading_and_is_named(request, tmp_path, remote, harm, name):
    url = request.getfixturevalue("s3") if remote else str(tmp_path / "set")
    add_source(url, "demos", [("a", 2)])
    fs, root = storage.locate(url)
    (path,) = [path for path in fs.find(root) if name in path.removeprefix(root)]
    data = bytearray(fs.cat_file(path))
    data[13 if name == "windows.bin" else 550] ^= 1
    fs.rm_file(path) if harm == "remove" else fs.pipe_file(path, bytes(data if harm == "flip" else data[:20]))

    shards = ShardSet(url, reading=LoaderSettings(cache_dir=str(tmp_path)))
    (found,) = find_damage(shards)
    assert f"{path} is damaged" in found
    with pytest.raises(UserError, match=f"{path} is damaged"):
        shards.window(0, 0), shards.text(0, 0)
