"""Runs a step in a new process that is short of address space or file descriptors."""

from conformance.support import run_python

PROGRAM = """
import asyncio, os, resource, sys, time
import numpy as np
import rtcore as rt

SOURCE = '''extern "C" __global__ void pair(int* x) {
    __shared__ int s[12000];
    s[threadIdx.x] = 1;
    __syncthreads();
    *x = s[0] + s[1];
}'''

def address_space():
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[0]) * resource.getpagesize()

def is_running(thread):
    try:
        with open(f"/proc/self/task/{thread}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "S"
    except OSError:  # it has just ended
        return True

def settled_address_space():
    # A thread's first malloc maps 128 MiB for a moment, which would later count as room.
    while True:
        size, others = address_space(), set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        if not any(map(is_running, others)) and address_space() == size:
            return size
        time.sleep(0.001)

setup, step, limit, room = sys.argv[1:]
exec(setup)
step, limit = compile(step, "<step>", "exec"), getattr(resource, limit)
if limit == resource.RLIMIT_AS:
    used = settled_address_space()
else:
    os.close(used := os.dup(0))
usual = resource.getrlimit(limit)
resource.setrlimit(limit, (used + int(room), usual[1]))
try:
    exec(step)
except Exception as error:
    resource.setrlimit(limit, usual)
    print(f"{type(error).__name__}: {error}")
    exec(step)
"""
CPU = "dev = rt.device('cpu')\n"
MISLEADING = ("install", "repair", "corrupt", "damaged", "invalid_image", "tmpdir", "fix the kernel")


def failure(setup, step, limit, room, **env):
    """The step's error, or nothing. The step must then work with the limit lifted."""
    text = run_python(PROGRAM, setup, step, limit, room, env=env).stdout
    assert not [word for word in MISLEADING if word in text.lower().replace("installed backends", "")], text
    return text


def without_address_space(setup, step, mebibytes, **env):
    return failure(setup, step, "RLIMIT_AS", int(mebibytes * 2**20), **env)


def without_descriptors(setup, step, spare, **env):
    return failure(setup, step, "RLIMIT_NOFILE", spare, **env)
