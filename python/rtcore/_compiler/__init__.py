"""The runtime compiler. Nothing here needs a GPU or starts a driver."""
