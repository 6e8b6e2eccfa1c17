"""The command line and the HTTP protocols. Knows nothing of tensors."""

VERSION = "0.1.0"
