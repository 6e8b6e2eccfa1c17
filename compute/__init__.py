"""Weight formats and their kernels. Knows nothing of models or files."""
