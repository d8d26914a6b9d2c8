"""The Python layer: the public classes over the compiled ones, and what need not be fast."""
