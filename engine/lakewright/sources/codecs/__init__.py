"""A codec turns the bytes of a file or a message into rows."""
