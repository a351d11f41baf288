"""Find which labels a model takes, and which formula its loss computes from them."""
