"""The embedding server, started as its users start it, against ONNX Runtime over real HTTP."""

import base64
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from conformance.support import eventually
from examples import servers

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
FILES = ("config.json", "sentence_bert_config.json", "tokenizer.json", "model.safetensors")
LONGEST = " ".join([["the", "quick", "brown", "fox", "jumps", "over", "a", "dog"][i % 8] for i in range(254)])


class Server(servers.Server):
    def embed(self, texts):
        status, body, _ = self.ask({"input": texts, "model": MODEL})
        assert status == 200, body
        assert [item["index"] for item in body["data"]] == list(range(len(body["data"])))
        return np.array([item["embedding"] for item in body["data"]])

    def stats(self):
        return self.ask(None, "GET", "/stats")[1]


serving = partial(servers.serving, "embedding_server", kind=Server)


@pytest.fixture(scope="module")
def reference():
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(
        hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), providers=["CPUExecutionProvider"]
    )
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(text):
        ids = np.array([tokenizer.encode(text).ids], "int64")
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(["last_hidden_state"], inputs)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    return lambda texts: np.array([embed(text) for text in texts])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mes modèles") / "all-MiniLM-L6-v2"
    folder.mkdir()
    for file in FILES:
        (folder / file).symlink_to(hf_hub_download(MODEL, file))
    return folder


@pytest.fixture(scope="module")
def server():
    with serving("--device", "cpu") as running:
        yield running


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() < 1e-4


def test_embeddings_match_onnx_runtime(server, reference):
    texts = ["Hello, world!", "Crème brûlée, 寿司 and 🙂", " ", "a\x00b\r\nc", LONGEST]
    texts += [f"Sentence {i} is {'very ' * i}long." for i in range(14)]
    assert_close(server.embed(texts), reference(texts))
    assert_close(server.embed(texts[1]), reference(texts[1:2]))


def test_token_ids_stand_for_their_text(server, reference):
    hello = [101, 7592, 102]
    assert_close(server.embed(hello), reference(["hello"]))
    assert_close(server.embed([[101, 102], "world", hello]), reference(["", "world", "hello"]))


def test_on_a_gpu_too(cuda, reference):
    texts = [
        "Hello, world!",
        "Tokens of several texts share a tile, and this one runs on into the second.",
        "x y z " * 3,
    ]
    with serving("--device", "cuda", "--buckets", "1", "4") as server:
        assert server.stats()["device"] == "cuda:0"
        assert_close(server.embed(texts), reference(texts))
        assert_close(server.embed("Short."), reference(["Short."]))


def test_concurrent_clients_each_get_their_own_embedding(server, reference):
    texts = [f"Client number {i} asks a question." for i in range(24)]
    with ThreadPoolExecutor(len(texts)) as clients:
        assert_close(np.concatenate(list(clients.map(server.embed, texts))), reference(texts))


def test_stats_count_rows_and_buckets_in_texts(server):
    before = server.stats()
    server.embed(["hello", "hello world"])
    after = server.stats()
    assert list(after["batches_by_bucket"]) == ["1", "4", "16"]
    assert [after[key] - before[key] for key in ("rows", "tokens", "padded_tokens")] == [2, 7, 256 - 7]


def test_the_answer_has_openais_form(server):
    status, body, _ = server.ask(
        b"\xef\xbb\xbf" + b'{"input": "Hello", "encoding_format": "base64", "user": "u"}'
    )
    packed = base64.b64decode(body["data"][0].pop("embedding"))
    assert (status, body) == (
        200,
        {
            "object": "list",
            "data": [{"object": "embedding", "index": 0}],
            "model": MODEL,
            "usage": {"prompt_tokens": 3, "total_tokens": 3},
        },
    )
    assert np.frombuffer(packed, "<f4").tolist() == server.embed("Hello")[0].tolist()
    assert server.ask(None, "GET", "/v1/models")[1]["data"][0]["id"] == MODEL


REFUSALS = {
    "bad JSON": (b'{"input": ', 400, "not valid JSON"),
    "no body": (b"", 400, "not valid JSON"),
    "not UTF-8": (b'{"input": "\xff"}', 400, "not valid JSON"),
    "deep JSON": (b"[" * 200_000, 400, "nested too deeply"),
    "no object": (b'["text"]', 400, "JSON object"),
    "no input": ({"model": MODEL}, 400, "no input"),
    "null": ({"input": None}, 400, "a string or a list"),
    "empty string": ({"input": ""}, 400, "input 0 is an empty string"),
    "empty list": ({"input": []}, 400, "empty list"),
    "empty item": ({"input": ["a", ""]}, 400, "input 1 is an empty string"),
    "no ids": ({"input": [[101, 102], []]}, 400, "input 1 is an empty list"),
    "floats": ({"input": [[101.0, 102]]}, 400, "neither a string nor"),
    "another tokenizer's ids": ({"input": [[15339, 1917]]}, 400, "start with 101 and end with 102"),
    "an id past the table": ({"input": [101, 30522, 102]}, 400, "0 to 30521"),
    "a negative id": ({"input": [101, -1, 102]}, 400, "0 to 30521"),
    "too many ids": ({"input": [101, *[5] * 255, 102]}, 400, "input 0 has 257 tokens"),
    "surrogate": ({"input": "\ud800"}, 400, "surrogate"),
    "one token too many": ({"input": ["a", LONGEST + " more"]}, 400, "input 1 has 257 tokens"),
    "a book": ({"input": "word " * 100_000}, 400, "100002 tokens"),
    "too many texts": ({"input": ["a"] * 257}, 400, "257 texts"),
    "huge body": ({"input": "a" * (1 << 20)}, 413, "larger than 1048576 bytes"),
    "other model": ({"input": "a", "model": "another"}, 404, MODEL),
    "dimensions": ({"input": "a", "dimensions": 64}, 400, "384"),
    "format": ({"input": "a", "encoding_format": ["hex"]}, 400, "float or base64"),
}


@pytest.mark.parametrize(("body", "status", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_request_gets_its_cause(server, body, status, cause):
    before = server.stats()["requests"]
    found, answer, _ = server.ask(body)
    assert (found, answer["error"]["type"]) == (status, "invalid_request_error")
    assert cause in answer["error"]["message"]
    assert server.stats()["requests"] == before


def test_other_routes_are_refused_in_json(server):
    for method, path, status in [("GET", "/v1/embeddings", 405), ("POST", "/embeddings", 404)]:
        found, answer, _ = server.ask(None, method, path)
        assert (found, answer["error"]["code"]) == (status, "unknown_route")


def test_it_listens_on_loopback_alone(server):
    assert server.addresses() == ["0100007F"]


def test_overload_gets_429_until_a_client_hangs_up_and_sigterm_stops_it(folder, reference):
    with serving(
        "--device", "cpu", "--model", folder, "--buckets", "1", "--depth", "1", "--max-queue", "1"
    ) as server:
        # Many seconds of work. What has yet to run of it fills the queue.
        with closing(server.send({"input": [LONGEST] * 256})):
            eventually(lambda: server.stats()["queued"] == 1)
            status, answer, headers = server.ask({"input": "One more."})
        assert (status, answer["error"]["code"], headers["Retry-After"]) == (429, "overloaded", "1")
        eventually(lambda: server.stats()["cancelled"] == 1)
        texts = ["One more.", LONGEST, "And two", "to share the third batch."]
        assert_close(server.embed(texts), reference(texts))
        server.assert_stops_in_spite_of_a_stalled_client()


def test_it_says_why_it_cannot_start(folder, tmp_path):
    complaint = partial(servers.complaint, "embedding_server")
    for file in FILES[:-1]:
        (tmp_path / file).symlink_to(folder / file)
    assert "has no model.safetensors" in complaint("--model", tmp_path)
    (tmp_path / FILES[-1]).write_bytes(b"cut short")
    assert "cannot be used" in complaint("--model", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in complaint("--port", str(taken.getsockname()[1]))
