"""`rtcore bench --on`, against a real sshd on loopback, with keys and settings of its own."""

import dataclasses
import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from cli.test_workers import HANG, is_running, write

from conformance.support import eventually
from rtcore import _cli, bench
from rtcore.bench import _agent, _channel, _plan, _progress, _remote

SSHD = shutil.which("sshd", path=f"/usr/sbin:/usr/local/sbin:{os.environ.get('PATH', '')}")
PYTHON = ["--python", sys.executable]
INTERRUPTIBLE = ["env", "--default-signal=INT"]  # a shell's background job inherits it as ignored


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A folder with an `ssh` that knows the hosts "box" and "nowhere", and the host's temporary folder."""
    if SSHD is None or shutil.which("ssh") is None:
        pytest.skip("needs ssh and sshd, from OpenSSH")
    folder = tmp_path_factory.mktemp("ssh")
    (folder / "tmp").mkdir()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # which a system makes when it starts its own
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            "PidFile none\nStrictModes no\nUsePAM no\nAuthenticationMethods publickey\nPermitUserRC no\n"
            f"SetEnv TMPDIR={folder}/tmp HOME={folder} RTCORE_DEVICE=cpu\n"
            'ForceCommand echo Welcome; eval "$SSH_ORIGINAL_COMMAND"\n'
        )
        (folder / "ssh_config").write_text(
            f"Host box\nPort {port}\nHost *\nPort {closed.getsockname()[1]}\nHostName 127.0.0.1\n"
            f"User {getpass.getuser()}\nIdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known\nBatchMode yes\nKexAlgorithms curve25519-sha256\n"
        )
        real = shlex.join([shutil.which("ssh"), "-F", str(folder / "ssh_config")])
        (folder / "ssh").write_text(f'#!/bin/bash\necho $$ > {folder}/ssh.pid\nexec {real} "$@"\n')
        (folder / "ssh").chmod(0o755)
        with subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", folder / "log"]) as sshd:
            try:
                eventually(lambda: sshd.poll() is not None or is_listening(port))
                assert sshd.poll() is None, (folder / "log").read_text()
                yield folder
            finally:
                sshd.terminate()


@pytest.fixture(autouse=True)
def _own_ssh_and_nothing_left(server, monkeypatch):
    monkeypatch.setenv("PATH", f"{server}:{os.environ['PATH']}")
    yield
    eventually(lambda: not os.listdir(server / "tmp"))
    assert not any(is_running(pid.read_text().strip()) for pid in server.glob("ssh.pid"))


def test_a_suite_runs_there_with_its_files(rtcore, tmp_path, monkeypatch):
    awkward = "it's $(touch ran) `x` é"
    Path(awkward, "data").mkdir(parents=True)
    Path(awkward, "data", "big").write_bytes(b"1" * 700_000)
    Path(awkward, "helper.py").write_text("N = 3")
    Path("unsent").touch()
    (python := tmp_path / f"{awkward} python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    python.chmod(0o755)
    body = """
import helper
print("over ssh:", "SSH_CONNECTION" in os.environ, os.path.exists("unsent"))
size = os.path.getsize(FOLDER + "/data/big")
suite.case("fine", size=[size], n=[helper.N])(lambda device, size, n: rt.Stream.record)
suite.case("crash")(lambda device: ctypes.string_at(0))
"""
    suite = write(f"{awkward}/suite.py", body, FOLDER=awkward)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(_progress, "_REDRAW_SECONDS", 0)
    sent = ["--send", f"{awkward}/data", f"{awkward}/helper.py"]
    status, _, err = rtcore("bench", suite, "--on", "box", "--python", python, "-o", "a.json", *sent)
    results = bench.load("a.json")
    assert (status, results[0].params, len(results[0].samples_ms)) == (1, {"size": 700_000, "n": 3}, 10)
    assert results.failures[0].reason.endswith(f"SIGSEGV ({tmp_path / suite}:11)")
    assert all(text in err for text in ("over ssh: True False", "0% preparing fine"))


def test_listing_there_and_a_suite_that_fails_there(rtcore):
    write("suite.py", "suite.case('k', n=[1, 2])(print)")
    assert rtcore("bench", "suite.py", "--on", "box", *PYTHON, "--list", "-k", "n=2").out == "k n=2 [hot]\n"
    write("suite.py", "import unsent")
    outcome = rtcore("bench", "suite.py", "--on", "box", *PYTHON)
    assert outcome.is_error(2, "On box: ") and "what --send names" in outcome.err


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--on", "nowhere"], 3, "nowhere cannot be reached: ssh: connect to host 127.0.0.1"),
        (["--on=-oProxyCommand=true"], 2, "not the name of a host"),
        (["--on", "box; true"], 2, "not the name of a host"),
        ([__file__, "--on", "box", "--send", "absent"], 2, "absent: No such file"),
        (["--on", "box", "--send", "kernels", "suite.py"], 2, "--send needs a FILE"),
        (["--on", "box", "--python", "no such; true"], 3, "On box, no such; true did not start"),
        (["--on", "box", "--python", "BARE"], 3, "has no rtcore"),
        (["--on", "box", *PYTHON], 3, "has a different rtcore"),
    ],
)
def test_a_host_that_cannot_be_used_gets_one_line(rtcore, tmp_path, monkeypatch, words, status, message):
    (bare := tmp_path / "bare").write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"')
    bare.chmod(0o755)
    monkeypatch.setattr(_remote, "version", lambda name: "99")
    outcome = rtcore("bench", *(bare if word == "BARE" else word for word in words))
    assert outcome.is_error(status, message), outcome


# It prints once the host has had time to send the results so far, and names the program that sends them.
HANG_AND_SAY = HANG.replace(
    "            ctypes.PyDLL",
    """            pathlib.Path(PIDS + ".agent").write_text(str(os.getppid()))
            time.sleep(SECONDS)
            os.write(1, b"hanging\\n")
            ctypes.PyDLL""",
)


@pytest.mark.parametrize(
    ("how", "status", "message"),
    [
        ("link", 3, "rtcore: error: The link to box was lost"),
        ("host", 3, "rtcore: error: The run on box was stopped there"),
        ("ctrl-c", 130, "rtcore: interrupted"),
    ],
)
def test_a_run_that_is_cut_off_keeps_its_results_and_leaves_no_process(
    server, tmp_path, how, status, message
):
    seconds = (_agent._LONG_STEP_SECONDS + 1) * (how == "link")
    write(tmp_path / "suite.py", HANG_AND_SAY, PIDS=str(pids := tmp_path / "pids"), SECONDS=seconds)
    words = ["bench", "suite.py", "--on", "box", *PYTHON, "-o", "a.json", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*INTERRUPTIBLE, sys.executable, "-m", "rtcore", *words], cwd=tmp_path, process_group=0, **pipes
    ) as process:
        assert process.stderr.readline() == "hanging\n"
        if how == "link":
            os.kill(int((server / "ssh.pid").read_text()), signal.SIGKILL)
        elif how == "host":
            os.kill(int((tmp_path / "pids.agent").read_text()), signal.SIGTERM)
        else:
            os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, err.count("\n"), err.startswith(message)) == (status, 1, True), err
    assert out == (tmp_path / "a.json").read_text()
    assert "interrupted" in bench.load(tmp_path / "a.json").find("case", hangs=False).flags
    eventually(lambda: not any(map(is_running, pids.read_text().split())))


SIGNAL_BOTH = """
def signal_both():
    os.kill(os.getppid(), signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGTERM)

if AT_IMPORT:
    signal_both()
suite.case("first")(lambda device: rt.Stream.record)
suite.case("second")(lambda device: signal_both())
"""


@pytest.mark.parametrize("at_import", [False, True])
def test_a_signal_that_ends_the_worker_too_is_no_benchmarks_fault(rtcore, at_import):
    write("suite.py", f"import signal{SIGNAL_BOTH}", AT_IMPORT=at_import)
    status, out, err = rtcore("bench", "suite.py", "--on", "box", *PYTHON)
    assert (status, "was stopped there" in err, "crashed" in out + err) == (3, True, False), out + err


def test_a_signal_leaves_a_long_message_its_time():
    program = (
        "import signal; from rtcore.bench import _agent as a; a._STOP_SECONDS = 0.01; link = a._Link(); "
        "signal.signal(signal.SIGALRM, signal.default_int_handler); "
        "signal.signal(signal.SIGTERM, link.request_stop); link.send(output='x' * 2**21)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as agent:
        incoming = Connection(os.dup(agent.stdout.fileno()), writable=False)
        with incoming:
            assert incoming.poll(30)
            agent.terminate()
            time.sleep(0.2)
            assert _channel.receive(incoming) == {"output": "x" * 2**21}


def test_another_thread_can_run_a_suite_there(tmp_path):
    suite = write(tmp_path / "suite.py", "suite.case('k')(lambda device: rt.Stream.record)")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(_cli.main, ["bench", str(suite), "--on", "box", *PYTHON]).result() == 0


# The program gets the signal when it is partway through the message that carries the worker's output.
SIGNAL_WITHIN_A_MESSAGE = """
import os, signal, sys
from multiprocessing.connection import Connection

send, receive = Connection._send, Connection._recv

def send_and_signal(self, data):
    if b'"output"' not in data:
        return send(self, data)
    send(self, data[:5])
    os.kill(os.getpid(), signal.SIGTERM)
    send(self, data[5:])

def receive_and_signal(self, size):
    data = receive(self, size)
    if b'"output"' in data.getvalue():
        os.kill(os.getpid(), signal.SIGINT)
    return data

if sys.argv[1] == "-c":
    Connection._send = send_and_signal
    exec(sys.argv[2])
else:
    Connection._recv = receive_and_signal
    from rtcore._cli import main
    sys.exit(main())
"""


@pytest.mark.parametrize(
    ("where", "status", "message"),
    [
        ("there", 3, "rtcore: error: The run on box was stopped there"),
        ("here", 130, "rtcore: interrupted"),
    ],
)
def test_a_signal_within_a_message_loses_nothing(tmp_path, where, status, message):
    write(tmp_path / "suite.py", HANG_AND_SAY, PIDS=str(tmp_path / "pids"), SECONDS=0)
    (program := tmp_path / "signalled").write_text(f"#!{sys.executable}{SIGNAL_WITHIN_A_MESSAGE}")
    program.chmod(0o755)
    here, there = (
        ([program], sys.executable) if where == "here" else ([sys.executable, "-m", "rtcore"], program)
    )
    words = ["bench", "suite.py", "--on", "box", "--python", there, "-o", "a.json"]
    done = subprocess.run([*INTERRUPTIBLE, *here, *words], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith(f"hanging\n{message}")) == (status, True), done.stderr
    assert "interrupted" in bench.load(tmp_path / "a.json").find("case", hangs=False).flags


def start_on_host(folder):
    words = ["bench", "suite.py", "--on", "box", *PYTHON, "-o", "a.json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    command = [*INTERRUPTIBLE, sys.executable, "-m", "rtcore", *words]
    return subprocess.Popen(command, cwd=folder, process_group=0, **pipes)


def test_ctrl_c_keeps_the_results_of_a_host_that_has_finished_ahead(server, tmp_path):
    """The output is more than a pipe holds, so this side is stuck in it, as behind a pager."""
    body = "print('x' * 80_000, flush=True); open(BEGAN, 'w').close()\n"
    body += "suite.case('k')(lambda device: rt.Stream.record)"
    write(tmp_path / "suite.py", body, BEGAN=str(tmp_path / "began"))
    with start_on_host(tmp_path) as process:
        eventually((tmp_path / "began").exists)
        eventually(lambda: not os.listdir(server / "tmp"))
        time.sleep(0.5)  # for ssh to close its input
        os.killpg(process.pid, signal.SIGINT)
        process.communicate()
    assert (process.returncode, [result.name for result in bench.load(tmp_path / "a.json")]) == (130, ["k"])


LOSE_A_SIGNAL = """
import os, signal, sys
from rtcore.bench import _agent

class Finalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

attend = _agent._Reporter.attend
_agent._Reporter.attend = lambda reporter: Finalizer() and attend(reporter)
exec(sys.argv[2])
"""


def test_a_signal_that_lands_in_a_finalizer_still_stops_the_host(rtcore, tmp_path):
    write("suite.py", "suite.case('k')(lambda device: rt.Stream.record)")
    (program := tmp_path / "signalled").write_text(f"#!{sys.executable}{LOSE_A_SIGNAL}")
    program.chmod(0o755)
    status, _, err = rtcore("bench", "suite.py", "--on", "box", "--python", program)
    assert (status, "was stopped there" in err) == (3, True), err


@pytest.mark.parametrize("stalls", ["before the plan", "while it sends"])
def test_the_host_cleans_up_when_the_link_goes_silent(server, tmp_path, stalls):
    """Nobody reads or closes the pipes, as when a cable is pulled."""
    body = "open(BEGAN, 'w').close(); print('x' * 2**20, flush=True); time.sleep(600)"
    suite = write(tmp_path / "suite.py", body, BEGAN=str(tmp_path / "began"))
    # The limit is cut only for the step that stalls, so that a slow upload does not meet it.
    step = "_unpack" if stalls == "before the plan" else "_run"
    program = (
        f"from rtcore.bench import _agent as a; a._SLOWEST_BYTES_PER_SECOND = 1e9; step = a.{step}; "
        f"a.{step} = lambda *arguments: setattr(a, '_SILENCE_SECONDS', 1) or step(*arguments); "
        "a._Link.should_stop = lambda link: False; a.main()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"TMPDIR": str(server / "tmp")}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **pipes) as agent:
        with Connection(os.dup(agent.stdin.fileno()), readable=False) as outgoing:
            _channel.send(outgoing, file=str(suite), executable=False)
            outgoing.send_bytes(suite.read_bytes())
            outgoing.send_bytes(b"")
            if stalls == "while it sends":
                plan = _plan.Plan([_plan.Source(str(suite))], "cpu", [], {}, timeout=600)
                _channel.send(outgoing, plan=dataclasses.asdict(plan), folder=str(tmp_path))
        agent.wait()
    assert (os.listdir(server / "tmp"), (tmp_path / "began").exists()) == ([], stalls == "while it sends")


def test_a_linked_folder_is_sent_and_a_loop_is_not(tmp_path):
    for folder in ("sent/.git", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "file").touch()
    (tmp_path / "sent/link").symlink_to("../elsewhere")
    (tmp_path / "sent/up").symlink_to("..")
    (tmp_path / "elsewhere/back").symlink_to("../sent")
    assert _remote._files_under([str(tmp_path / "sent")]) == [str(tmp_path / "sent/link/file")]
