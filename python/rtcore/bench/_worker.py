"""The program of a worker process: it loads a suite, and takes the steps that `_process.Worker` asks for."""

import contextlib
import ctypes
import faulthandler
import os
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from rtcore.bench import _channel, _loading, _plan
from rtcore.bench._errors import place_of
from rtcore.bench._provenance import describe_run
from rtcore.bench._resources import DeviceResources
from rtcore.bench._session import Session
from rtcore.bench._suite import Suite

_PR_SET_PDEATHSIG = 1


def main() -> None:
    channel, stderr = map(int, sys.argv[1:])
    # A worker that hangs would never notice that its parent has gone.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    # Standard error has been the parent's log, for a failure to start. Now only stack dumps go there.
    log = os.dup(2)
    os.dup2(stderr, 2)
    os.close(stderr)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log, chain=True)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it prints from the background
    os.set_inheritable(channel, False)
    Suite._in_worker = True
    connection = Connection(channel)
    try:
        _channel.send(connection, protocol=_channel.PROTOCOL)
        _serve(connection)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # or a thread of the user's could keep it alive until it is killed


def _serve(connection: Connection) -> None:
    request = _channel.receive(connection)
    source = _plan.Source(**request["source"])
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_loading.default_device(request["device"]))
            stack.enter_context(_loading.script_environment(source))
            suite = _loading.find_suite(source)
            chosen, device = suite._choose(request["only"]), _loading.open_device(None)
        except _plan.REFUSALS as error:
            _channel.send(connection, **_plan.describe_refusal(error))
            return
        resources = stack.enter_context(DeviceResources(device))
        session = Session(chosen, resources, suite._options, request["overrides"], request["time_share"])
        reply: _channel.Message = {"benchmarks": [vars(benchmark.identity) for benchmark in chosen]}
        reply["places"] = [place_of(benchmark.setup) for benchmark in chosen]
        if request["wants_facts"]:  # which load the CUDA libraries, for their versions
            reply["facts"] = {"name": suite.name, "baseline": suite._baseline, **describe_run(device)}
        while True:
            sys.stdout.flush()  # or a crash would lose it
            _channel.send(connection, **reply)
            reply = vars(session.step(**_channel.receive(connection)))


if __name__ == "__main__":
    main()
