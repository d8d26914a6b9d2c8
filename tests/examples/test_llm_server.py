"""The language-model server, started as its users start it, with OpenAI's client over real HTTP."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cached_property, partial

import openai
import pytest
import random_llama
from prometheus_client.parser import text_string_to_metric_families

from conformance.support import eventually
from examples import servers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# With this context an answer takes minutes, so it ends only when its client goes.
CONTEXT = 1 << 17


def said(text):
    return [{"role": "user", "content": text}]


class Server(servers.Server):
    @cached_property
    def client(self):
        http = openai.DefaultHttpxClient(trust_env=False)  # never through a proxy
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http)

    def chat(self, text, **options):
        model = self.client.models.list().data[0].id
        return self.client.chat.completions.create(model=model, messages=said(text), **options)

    def answer(self, text, **options):
        return self.chat(text, **options).choices[0].message.content

    def metric(self, name, **labels):
        with closing(self.send(None, "GET", "/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            each.value for each in samples if each.name == name and labels.items() <= each.labels.items()
        )


serving = partial(servers.serving, "llm_server", kind=Server)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = random_llama.TINY | {"max_position_embeddings": CONTEXT}
    return random_llama.save(tmp_path_factory.mktemp("mes modèles") / "tiny llama", config)


@pytest.fixture(scope="module")
def server(folder):
    sizes = "--context", "96", "--blocks", "3", "--max-sequences", "3", "--step-tokens", "8"
    with serving("--device", "cpu", "--model", folder, *sizes) as running:
        yield running


def test_smollm2_answers_openais_client():
    question = "What is the capital of France?"
    with serving("--device", "cpu") as server:
        options = {"temperature": 0, "stream_options": {"include_usage": True}}
        first, *middle, last, usage = server.chat(question, stream=True, **options)
        assert (first.model, first.choices[0].delta.role) == (MODEL, "assistant")
        text = "".join(chunk.choices[0].delta.content for chunk in middle)
        assert text.startswith("The capital of France is Paris.")
        assert (last.choices[0].finish_reason, usage.usage.completion_tokens) == ("stop", len(middle) + 1)
        cut = server.chat(question, temperature=0, stop=["nce is", "Lyon"]).choices[0]
        assert (cut.message.content, cut.finish_reason) == ("The capital of Fra", "stop")


def test_a_stream_has_the_same_text_as_a_whole_answer(server):
    whole = server.chat("Crème 🙂", temperature=0, max_completion_tokens=60)
    assert (whole.model, whole.object, whole.choices[0].finish_reason) == (
        "tiny llama",
        "chat.completion",
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        14,
        60,
        74,
    )
    parts = [{"type": "text", "text": "Crème 🙂"}]
    chunks = list(server.chat(parts, temperature=0, max_tokens=60, stream=True))
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert len({chunk.id for chunk in chunks}) == 1
    assert server.chat("Crème 🙂").usage.total_tokens == 96


def test_a_seed_gives_the_same_answer_alone_and_in_a_crowd(server):
    def ask(seed):
        return server.answer("Hello", seed=seed, top_p=0.9)

    alone = list(map(ask, range(-3, 3)))
    assert len(set(alone)) == 6
    with ThreadPoolExecutor(6) as clients:
        assert list(clients.map(ask, range(-3, 3))) == alone


def test_penalties_reach_the_sampler(server):
    def ask(**options):
        return server.answer("Hello", temperature=0, max_tokens=40, **options)

    answers = [ask(), ask(presence_penalty=-2), ask(frequency_penalty=-2), ask(frequency_penalty=2)]
    assert len(set(answers)) == 4


def test_the_model_can_be_looked_up_by_name(server):
    assert server.client.models.retrieve("someone/tiny llama") == server.client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="only the model tiny llama"):
        server.client.models.retrieve("another")


def test_on_a_gpu_too(cuda, folder, server):
    sizes = "--context", "96", "--blocks", "3", "--max-sequences", "3", "--step-tokens", "4"
    with serving("--device", "cuda", "--model", folder, *sizes) as other:
        for options in ({"temperature": 0}, {"seed": 1, "top_p": 0.8}):
            assert other.answer("Hi", max_tokens=5, **options) == server.answer("Hi", max_tokens=5, **options)


def test_metrics_count_requests_and_tokens(server):
    expected = {
        "llm_requests_total": 1,
        "llm_generated_tokens_total": 7,
        "llm_processed_tokens_total": 5 + 6,
        "llm_steps_total": 7,
        "llm_first_token_seconds_count": 1,
        "llm_next_token_seconds_count": 6,
    }
    before = {name: server.metric(name) for name in expected}
    server.chat("Hi", max_tokens=7)
    assert {name: server.metric(name) - before[name] for name in expected} == expected
    assert server.metric("llm_cache_free_blocks") == server.metric("llm_cache_blocks") == 3


HELLO = {"messages": said("Hello")}
REFUSALS = {
    "bad JSON": (b'{"messages": ', 400, "not valid JSON"),
    "no messages": ({"messages": []}, 400, "at least one message"),
    "a bare string": ({"messages": ["Hello"]}, 400, "messages[0] must be an object"),
    "a role": ({"messages": [{"role": "tool", "content": ""}]}, 400, "messages[0].role must be one of"),
    "no content": ({"messages": said(None)}, 400, "messages[0].content must be a string"),
    "an image": ({"messages": said([{"type": "image_url"}])}, 400, "only parts of the type text"),
    "a surrogate": ({"messages": said("\ud800")}, 400, "surrogate"),
    "a full context": ({"messages": said("a" * 93)}, 400, "have 96 tokens"),
    "a book": ({"messages": said("word " * 20_000)}, 400, "context is 96 tokens"),
    "a long answer": (HELLO | {"max_tokens": 89}, 400, "may have 89"),
    "no answer": (HELLO | {"max_tokens": 0}, 400, "max_tokens must be an integer from 1"),
    "a flag for a number": (HELLO | {"max_tokens": True}, 400, "max_tokens must be an integer"),
    "NaN": (HELLO | {"temperature": float("nan")}, 400, "temperature must be a number from 0 to 2"),
    "top_p": (HELLO | {"top_p": 1.5}, 400, "top_p must be"),
    "a penalty": (HELLO | {"presence_penalty": 3}, 400, "presence_penalty must be a number from -2 to 2"),
    "stops": (HELLO | {"stop": list("abcde")}, 400, "up to 4 strings"),
    "stream": (HELLO | {"stream": "yes"}, 400, "true or false"),
    "choices": (HELLO | {"n": 2}, 400, "does not support n"),
    "tools": (HELLO | {"tools": [{"type": "function"}], "stream": True}, 400, "does not support tools"),
    "a huge body": ({"messages": said("a" * (1 << 20))}, 413, "larger than 1048576 bytes"),
    "another model": (HELLO | {"model": "another"}, 404, "only the model tiny llama"),
}


@pytest.mark.parametrize(("body", "status", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_request_gets_its_cause(server, body, status, cause):
    before = server.metric("llm_steps_total")
    found, answer, _ = server.ask(body)
    assert (found, answer["error"]["type"]) == (status, "invalid_request_error")
    assert cause in answer["error"]["message"]
    assert server.metric("llm_steps_total") == before


def test_it_listens_on_loopback_alone(server):
    assert server.addresses() == ["0100007F"]


def test_overload_gets_429_hang_ups_free_blocks_and_sigterm_stops_it(folder):
    sizes = "--context", str(CONTEXT), "--blocks", "4096", "--max-sequences", "2", "--max-queue", "1"
    with serving("--device", "cpu", "--model", folder, "--step-tokens", "2", *sizes) as server:
        with ExitStack() as clients:
            for count, stream in enumerate([True, False, True], 1):
                clients.enter_context(closing(server.send(HELLO | {"stream": stream})))
                eventually(lambda count=count: server.metric("llm_sequences") == count)
            assert server.metric("llm_sequences", state="waiting") == 1
            assert server.metric("llm_cache_free_blocks") < 4096
            for stream in (False, True):
                with pytest.raises(openai.RateLimitError) as refusal:
                    server.chat("One more.", stream=stream)
                assert (refusal.value.code, refusal.value.response.headers["Retry-After"]) == (
                    "overloaded",
                    "1",
                )
        eventually(lambda: server.metric("llm_requests_total", outcome="cancelled") == 3)
        assert server.metric("llm_requests_total", outcome="rejected") == 2
        assert (server.metric("llm_sequences"), server.metric("llm_cache_free_blocks")) == (0, 4096)
        assert server.chat("One more.", max_tokens=3).usage.completion_tokens == 3
        with closing(server.send(HELLO | {"stream": True})):  # it never reads its answer
            eventually(lambda: server.metric("llm_sequences") == 1)
            server.assert_stops_in_spite_of_a_stalled_client()


def test_it_says_why_it_cannot_start(folder, tmp_path):
    complaint = partial(servers.complaint, "llm_server")
    assert "has no config.json" in complaint("--model", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in complaint("--port", str(taken.getsockname()[1]))
