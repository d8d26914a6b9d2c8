"""The embedding example's encoder on one thread of the CPU device, beside ONNX Runtime on one thread.

Needs the example's requirements and onnxruntime, and downloads all-MiniLM-L6-v2 in both forms. The two take
turns, each one's best time counts, and their results are compared. Exits with status 1 if the target is
missed.
"""

import argparse
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import rtcore as rt

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
TARGET = 3


def best_times(encoder: Any, session: Any, tokens: int, seconds: float) -> list[float]:
    device, ids = encoder.device, np.random.default_rng(0).integers(1000, 20_000, (1, tokens))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    inputs = device.upload(ids[0].astype("int32")), device.upload(np.array([0, tokens], "int32"))
    embedding, stream = device.empty((1, encoder.hidden), "float32"), device.default_stream
    with stream.capture() as graph:
        encoder.forward(stream, tokens, *inputs, embedding)
    executable = graph.instantiate()

    def ours() -> Any:
        executable.launch(stream)
        return embedding.numpy()[0]

    def theirs() -> Any:
        mean = session.run(["last_hidden_state"], feed)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    np.testing.assert_allclose(ours(), theirs(), atol=1e-5)
    best, end = [math.inf] * 2, time.perf_counter() + seconds
    while math.inf in best or time.perf_counter() < end:
        for index, run in enumerate((ours, theirs)):
            for _ in range(3):
                start = time.perf_counter()
                run()
                best[index] = min(best[index], time.perf_counter() - start)
    return best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="how long each length is timed")
    parser.add_argument("--tokens", type=int, nargs="+", default=[10, 256])
    arguments = parser.parse_args()
    sys.path += [str(EXAMPLES), str(EXAMPLES / "embedding_server")]
    import checkpoint
    from encoder import Encoder

    encoder = Encoder(rt.device("cpu"), checkpoint.load())
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    model = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    print(f"CPU device: {encoder.device.attributes.name}; ONNX Runtime {onnxruntime.__version__}\n")
    print(f"{'tokens':>6}{'rtcore ms':>12}{'ONNX Runtime ms':>18}{'ratio':>8}{'target':>8}")
    met = True
    for tokens in arguments.tokens:
        ours, theirs = best_times(encoder, session, tokens, arguments.seconds)
        met &= ours <= TARGET * theirs
        outcome = "met" if ours <= TARGET * theirs else "MISSED"
        print(f"{tokens:6}{ours * 1e3:12.2f}{theirs * 1e3:18.2f}{ours / theirs:8.2f}{TARGET:8}  {outcome}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
