"""The language-model server's benchmarks run, on a tiny model. Nothing here judges a time."""

import json
import subprocess
import sys

import random_llama

from project.support import CHECKOUT


def figures(script, *options):
    command = [sys.executable, CHECKOUT / "benchmarks" / script, "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert "Traceback" not in done.stderr
    return json.loads(done.stdout)["figures"]


def test_the_server_is_compared_with_transformers(tmp_path):
    model = random_llama.save(tmp_path, random_llama.TINY)
    rows = figures("llm_speed.py", "--model", model, "--tokens", "4", "--rounds", "1")
    assert [row["clients"] for row in rows] == [1, 8]
    assert all(row["ratio"] == row["rtcore"] / max(row["float32"], row["bfloat16"]) > 0 for row in rows)


def test_memory_is_reported_and_no_block_is_lost():
    rows = figures("llm_memory.py", "--requests", "100")
    assert [(row["requests"], row["free_blocks"]) for row in rows] == [(20 * n, 8) for n in range(1, 6)]
    assert all(row["resident_bytes"] > 0 and row["cancelled"] <= row["requests"] / 10 for row in rows)


def test_the_gap_between_steps_is_reported(cuda):
    rows = figures("llm_step_gap.py", "--device", "cuda")
    assert [row["clients"] for row in rows] == [1, 8]
    assert all(row["step_us"] > 0 and min(row["gap_us"], row["serial_gap_us"]) >= 0 for row in rows)
