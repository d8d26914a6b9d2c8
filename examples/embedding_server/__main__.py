"""Serves sentence embeddings at POST /v1/embeddings, as OpenAI's API does, to this machine only."""

import argparse
import contextlib
import socket
import sys

try:
    import checkpoint
    import uvicorn
    from encoder import Encoder
    from service import create_app
except ImportError as missing:
    sys.exit(f"{missing}. Run: pip install -r examples/embedding_server/requirements.txt")

import rtcore as rt

LOOPBACK = "127.0.0.1"


def main() -> None:
    """Reads the command line, and serves until Ctrl-C or SIGTERM."""
    parser = argparse.ArgumentParser("python examples/embedding_server", description=__doc__)
    parser.add_argument("--model", default=checkpoint.DEFAULT_MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one (default: 8000)")
    parser.add_argument(
        "--buckets", type=int, nargs="+", default=[1, 4, 16], help="batch sizes (default: 1 4 16)"
    )
    parser.add_argument("--depth", type=int, default=2, help="batches in flight (default: 2)")
    parser.add_argument("--max-queue", type=int, default=256, help="requests that can wait (default: 256)")
    options = parser.parse_args()

    # Bound first, so that a port in use is reported before the model is loaded.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    try:
        listener.bind((LOOPBACK, options.port))
        listener.listen()
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {options.port}: {error}. Choose another with --port.")
    try:
        device = rt.device(options.device)
        model = checkpoint.load(options.model)
        encoder = Encoder(device, model)
        pipe = encoder.pipeline(buckets=options.buckets, depth=options.depth, max_queue=options.max_queue)
    except (checkpoint.CheckpointError, rt.Error, ValueError) as error:
        sys.exit(str(error))
    model.weights.clear()  # the device has them

    url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1/embeddings"
    print(f"Serving {model.name} on {device} at {url}", flush=True)
    uvicorn.Server(uvicorn.Config(create_app(model, pipe), log_level="warning")).run([listener])


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
