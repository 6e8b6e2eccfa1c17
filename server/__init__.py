"""The command line and the HTTP protocols. Knows nothing of tensors."""
