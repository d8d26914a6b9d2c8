"""Listening on loopback, and stopping in time."""

import argparse
import asyncio
import socket
import sys

import uvicorn
from starlette.applications import Starlette

LOOPBACK = "127.0.0.1"
# After SIGTERM or Ctrl-C, open requests get this long. Then their connections are cut.
GRACE_SECONDS = 4
# Longer than clients keep an idle connection, or one could send a request just as the server closes it.
IDLE_SECONDS = 120


def create_parser(folder: str, description: str | None, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python examples/{folder}", description=description)
    parser.add_argument("--model", default=model, help=f"a folder, or a name on the hub (default: {model})")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one (default: 8000)")
    return parser


def listen(port: int) -> socket.socket:
    """Call it first, so that a port in use is reported before the model is loaded."""
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    try:
        listener.bind((LOOPBACK, port))
        listener.listen()
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {port}: {error}. Choose another with --port.")
    return listener


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._cut_connections)
        await super().shutdown(sockets)

    def _cut_connections(self) -> None:
        """Their requests then end as after any hang-up. A client that is stalled would never let them."""
        for connection in tuple(self.server_state.connections):
            connection.transport.abort()


def serve(app: Starlette, listener: socket.socket, what: str, path: str) -> None:
    """Serves until SIGTERM or Ctrl-C."""
    print(f"Serving {what} at http://{LOOPBACK}:{listener.getsockname()[1]}{path}", flush=True)
    config = uvicorn.Config(
        app, log_level="warning", timeout_keep_alive=IDLE_SECONDS, timeout_graceful_shutdown=GRACE_SECONDS + 3
    )
    _Server(config).run([listener])
