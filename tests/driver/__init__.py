"""The CUDA driver's rules, stated through cuda.bindings alone, for the simulator and for a GPU."""
