"""Tests of the project as a whole: its layers, manual, examples and packages."""
