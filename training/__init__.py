"""Fine-tuning of all parameters within a memory budget."""
