"""The compiled modules, one for each layer of src/, with their stubs and the one piece of them that must be Python."""
