"""Observers of the calls that queue and wait: the tracer and the race checker."""
