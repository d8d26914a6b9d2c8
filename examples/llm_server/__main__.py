"""Serves a Llama chat model at POST /v1/chat/completions, as OpenAI's API does, to this machine only."""

import contextlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

try:
    from llm_server import checkpoint
    from llm_server.engine import Engine
    from llm_server.service import create_app
    from server_common import serve
except ImportError as missing:
    sys.exit(f"{missing}. Run: pip install -r examples/llm_server/requirements.txt")

import rtcore as rt

SIZES = {
    "context": (2048, "tokens in a prompt and its answer"),
    "blocks": (256, "blocks of the KV cache, of 32 tokens each"),
    "max_sequences": (16, "sequences that run at once"),
    "step_tokens": (128, "tokens in one step"),
    "max_queue": (64, "requests that can wait"),
}


def main() -> None:
    """Reads the command line, and serves until Ctrl-C or SIGTERM."""
    parser = serve.create_parser("llm_server", __doc__, checkpoint.DEFAULT_MODEL)
    for name, (default, meaning) in SIZES.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} (default: {default})")
    options = parser.parse_args()
    for name in SIZES:
        if not (least := int(name != "max_queue")) <= getattr(options, name) < 2**24:
            parser.error(f"--{name.replace('_', '-')} must be {least} to {2**24 - 1}")

    listener = serve.listen(options.port)
    try:
        device = rt.device(options.device)
        sizes = {"context": options.context, "blocks": options.blocks, "slots": options.max_sequences}
        model, chat = checkpoint.load(options.model, device, **sizes)
        engine = Engine(model, step_tokens=options.step_tokens, max_queue=options.max_queue)
    except (checkpoint.CheckpointError, rt.Error, ValueError) as error:
        sys.exit(str(error))
    serve.serve(create_app(engine, chat), listener, f"{chat.name} on {device}", "/v1/chat/completions")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
