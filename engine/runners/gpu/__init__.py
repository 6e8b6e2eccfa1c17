"""The fused and packed runners on a GPU. They need Triton."""
