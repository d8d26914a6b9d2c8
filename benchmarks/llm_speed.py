"""Tokens a second from examples/llm_server on the CPU device, beside transformers on as many threads.

The server is asked over HTTP, by clients that stream. transformers runs in this process with no server,
and gets all the prompts as one batch. Both are greedy, and both times include the prompts. Exits with
status 1 if the server makes less than half as many tokens a second as transformers at its best.
"""

import argparse
import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import interleaved

CHECKOUT = Path(__file__).resolve().parents[1]
CLIENTS, TARGET = (1, 8), 0.5
SUBJECTS = ("fox", "ship", "king", "robot", "river", "baker", "dragon", "clock")
CONVERSATIONS = [[{"role": "user", "content": f"Tell me a long story about a {each}."}] for each in SUBJECTS]


@contextmanager
def server(model: str, *options: str) -> Iterator[int]:
    """Gives its port."""
    command = [sys.executable, CHECKOUT / "examples/llm_server", "--port", "0", "--model", model, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (ready := re.search(r":(\d+)/v1/", process.stdout.readline())):
                sys.exit("The server did not start.")
            yield int(ready[1])
        finally:
            process.terminate()


@contextmanager
def response(port: int, path: str, body: dict[str, Any] | None = None) -> Iterator[http.client.HTTPResponse]:
    """The client hangs up at the end of the block."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body).encode())
        with connection.getresponse() as answer:
            if answer.status != 200:
                raise RuntimeError(f"status {answer.status}: {answer.read().decode()}")
            yield answer


def served(port: int, clients: int, tokens: int) -> int:
    """How many tokens the clients got."""

    def ask(messages: list[dict[str, str]]) -> int:
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "stream": True}
        with response(
            port, "/v1/chat/completions", body | {"stream_options": {"include_usage": True}}
        ) as answer:
            *_, usage, _done = answer.read().strip().split(b"\n\n")
        return json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, CONVERSATIONS[:clients]))


def measure(name: str, tokens: int, rounds: int) -> list[dict[str, Any]]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    dtypes = ("float32", "bfloat16")
    models = {each: transformers.AutoModelForCausalLM.from_pretrained(name, dtype=each) for each in dtypes}

    def make(contender: str, clients: int, tokens: int) -> int:
        if contender == "rtcore":
            return served(port, clients, tokens)
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        batch = tokenizer.apply_chat_template(CONVERSATIONS[:clients], **options)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        ids = models[contender].generate(
            **batch, **lengths, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
        return ids.numel() - batch["input_ids"].numel()

    def rate(contender: str, clients: int, tokens: int) -> float:
        time.sleep(0.05)  # the last contender's threads may still be spinning
        start = time.perf_counter()
        return make(contender, clients, tokens) / (time.perf_counter() - start)

    rows = []
    with server(name, "--device", "cpu") as port:
        for clients in CLIENTS:
            found = [
                {each: rate(each, clients, count) for each in ("rtcore", *dtypes)}
                for count in [2] + [tokens] * rounds
            ][1:]
            rates = {each: statistics.median(one[each] for one in found) for each in found[0]}
            ratios = [one["rtcore"] / max(map(one.get, dtypes)) for one in found]
            rows.append({"clients": clients, **rates, "ratio": statistics.median(ratios), "ratios": ratios})
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer (default: 64)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    rows = measure(arguments.model, arguments.tokens, arguments.rounds)
    if arguments.json:
        print(json.dumps({"version": 1, "machine": interleaved.machine(), "figures": rows}, indent=2))
    else:
        print(f"Tokens a second; {interleaved.machine()}; no GPU\n")
        print(f"clients    rtcore  transformers float32  bfloat16   ratio (at least {TARGET})")
        for row in rows:
            print(
                f"{row['clients']:7}{row['rtcore']:10.1f}{row['float32']:22.1f}{row['bfloat16']:10.1f}"
                f"{row['ratio']:8.2f} ({min(row['ratios']):.2f} to {max(row['ratios']):.2f})"
                f"  {'met' if row['ratio'] >= TARGET else 'MISSED'}"
            )
    return int(any(row["ratio"] < TARGET for row in rows))


if __name__ == "__main__":
    sys.exit(main())
