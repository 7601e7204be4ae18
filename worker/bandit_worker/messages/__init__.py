"""The JSON messages that users write and read. Each model is the one definition of its message."""
