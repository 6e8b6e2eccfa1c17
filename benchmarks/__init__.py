"""Times tierserve beside its peers."""
