"""Ways to compute one step's logits, from the most general to the fastest."""
