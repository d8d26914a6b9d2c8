"""The built-in suite as a file that a worker process can load, or ssh can send."""

from rtcore._cli import machine

suite = machine.suite()
