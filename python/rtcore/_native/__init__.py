"""The compiled modules, one for each layer of src/, and their stubs."""
