"""Settings. Imports nothing else of tierserve."""
