"""The resident memory of examples/llm_server over many requests to a tiny model, on the CPU device.

Eight clients share a cache that is too small for them, so sequences are swapped out. Every tenth client
hangs up once its answer has begun. Exits with status 1 if memory grows after the first fifth of the
requests by more than the target, or if a block of the cache is lost.
"""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import interleaved
from llm_speed import CHECKOUT, response, server
from prometheus_client.parser import text_string_to_metric_families

sys.path.append(str(CHECKOUT / "tools"))
import random_llama

CLIENTS, BLOCKS, PARTS, GROWTH_TARGET = 8, 8, 5, 0.01


def ask(port: int, index: int) -> None:
    hangs_up = index % 10 == 0
    body = {
        "messages": [{"role": "user", "content": "x" * (index % 40)}],
        "stream": hangs_up or index % 2 == 1,
    }
    with response(port, "/v1/chat/completions", body | {"max_tokens": 200 if hangs_up else 8}) as answer:
        answer.read(400 if hangs_up else None)


def metrics_once_idle(port: int) -> dict[str, float]:
    while True:
        with response(port, "/metrics") as answer:
            families = text_string_to_metric_families(answer.read().decode())
        samples = [sample for family in families for sample in family.samples]
        if not any(each.value for each in samples if each.name == "llm_sequences"):
            return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}
        time.sleep(0.01)


def measure(requests: int) -> list[dict[str, int]]:
    names = {
        "cancelled": "llm_requests_total cancelled",
        "swaps": "llm_swaps_total",
        "free_blocks": "llm_cache_free_blocks",
        "resident_bytes": "process_resident_memory_bytes",
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CLIENTS) as pool:
        random_llama.save(Path(folder), random_llama.TINY)
        with server(folder, "--device", "cpu", "--blocks", str(BLOCKS)) as port:
            for part in range(PARTS):
                start, end = requests * part // PARTS, requests * (part + 1) // PARTS
                list(pool.map(partial(ask, port), range(start, end)))
                found = metrics_once_idle(port)
                rows.append({"requests": end} | {key: int(found.get(name, 0)) for key, name in names.items()})
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    arguments = parser.parse_args()
    rows = measure(arguments.requests)
    growth = rows[-1]["resident_bytes"] / rows[0]["resident_bytes"] - 1
    met = growth <= GROWTH_TARGET and all(row["free_blocks"] == BLOCKS for row in rows)
    if arguments.json:
        print(json.dumps({"version": 1, "machine": interleaved.machine(), "figures": rows}, indent=2))
    else:
        print(f"{interleaved.machine()}; no GPU\n")
        for cells in ([key.replace("_", " ") for key in rows[0]], *(row.values() for row in rows)):
            print("".join(f"{cell:>16}" for cell in cells))
        print(f"\nGrowth: {growth:.2%}, at most {GROWTH_TARGET:.0%}. {'Met' if met else 'MISSED'}.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
