"""How a region runs: its node in autograd, its CUDA graphs, and the rule that picks the way."""
