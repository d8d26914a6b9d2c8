"""Starts an example server as its users do, and talks to it over real HTTP."""

import http.client
import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


class Server:
    def __init__(self, process, port, path):
        self.process, self.port, self.path = process, port, path

    def send(self, body, method="POST", path=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path or self.path, body, {"Content-Type": "application/json"})
        return connection

    def ask(self, *request):
        with closing(self.send(*request)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read()), response.headers

    def addresses(self):
        """Those that it listens on, as the kernel writes them."""
        tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
        return re.findall(rf"(\w+):{self.port:04X} 0+:0000 0A", "".join(tables))

    def assert_stops_in_spite_of_a_stalled_client(self):
        with socket.create_connection(("127.0.0.1", self.port)) as stalled:
            head = f"POST {self.path} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\nExpect: 100-continue\r\n"
            stalled.sendall(f"{head}\r\n".encode())
            assert b"100 Continue" in stalled.recv(100)  # the application is waiting for the body
            self.process.terminate()
            output = self.process.communicate(timeout=100)[0]
            assert (output, self.process.returncode) == ("", -signal.SIGTERM)


@contextmanager
def serving(example, *options, kind=Server):
    """At the end it must stop at Ctrl-C, having printed nothing more."""
    command = [sys.executable, EXAMPLES / example, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            output = ""
            while not (ready := re.search(r"at http://127\.0\.0\.1:(\d+)(/\S+)\n", output)):
                output += (line := process.stdout.readline())
                assert line, output
            yield kind(process, int(ready[1]), ready[2])
            if process.returncode is None:
                process.send_signal(signal.SIGINT)
                assert (process.communicate(timeout=100)[0], process.returncode) == ("", 0)
        finally:
            process.kill()


def complaint(example, *options):
    """Why it does not start."""
    command = [sys.executable, EXAMPLES / example, "--device", "cpu", "--port", "0", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr
