"""A mixture of experts. Shapes depend only on the number of tokens and the host reads nothing, as CUDA graphs need."""
