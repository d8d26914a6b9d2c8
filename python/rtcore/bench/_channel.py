"""Messages between rtcore's processes: JSON over pipes, so that the other end's data is never run."""

import json
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

# Raise it when a message changes. The two ends may have different installations of rtcore.
PROTOCOL = 2
# The line with which the far end of ssh begins, after whatever the login scripts there have printed.
GREETING = b"rtcore.bench is here\n"

Message = dict[str, Any]


def encode(message: Message) -> bytes:
    return json.dumps(message, default=np.generic.item).encode()


def send(connection: Connection, **message: Any) -> None:
    connection.send_bytes(encode(message))


def receive(connection: Connection) -> Message:
    message: Message = json.loads(connection.recv_bytes())
    return message
