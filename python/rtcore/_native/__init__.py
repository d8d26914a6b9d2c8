"""The compiled modules, one for each layer of src/, with their stubs and their one Python helper."""
