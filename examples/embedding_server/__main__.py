"""Serves sentence embeddings at POST /v1/embeddings, as OpenAI's API does, to this machine only."""

import contextlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

try:
    import checkpoint
    from encoder import Encoder
    from service import create_app

    from server_common import serve
except ImportError as missing:
    sys.exit(f"{missing}. Run: pip install -r examples/embedding_server/requirements.txt")

import rtcore as rt


def main() -> None:
    """Reads the command line, and serves until Ctrl-C or SIGTERM."""
    parser = serve.create_parser("embedding_server", __doc__, checkpoint.DEFAULT_MODEL)
    parser.add_argument(
        "--buckets",
        type=int,
        nargs="+",
        default=[1, 4, 16],
        help="batch sizes, in texts of full length; shorter ones take less room (default: 1 4 16)",
    )
    parser.add_argument(
        "--max-rows", type=int, help="texts in one batch (default: 64, or the largest bucket)"
    )
    parser.add_argument("--depth", type=int, default=2, help="batches in flight (default: 2)")
    parser.add_argument("--max-queue", type=int, default=256, help="requests that can wait (default: 256)")
    options = parser.parse_args()

    listener = serve.listen(options.port)
    try:
        device = rt.device(options.device)
        model = checkpoint.load(options.model)
        pipe = Encoder(device, model).pipeline(
            buckets=[texts * model.max_tokens for texts in options.buckets],
            max_rows=max(64, *options.buckets) if options.max_rows is None else options.max_rows,
            depth=options.depth,
            max_queue=options.max_queue,
        )
    except (checkpoint.CheckpointError, rt.Error, ValueError) as error:
        sys.exit(str(error))
    model.weights.clear()  # the device has them
    serve.serve(create_app(model, pipe), listener, f"{model.name} on {device}", "/v1/embeddings")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
