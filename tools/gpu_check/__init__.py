"""The parts of scripts/gpu-check. Only its child processes import what is under test."""
