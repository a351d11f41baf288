"""A small shop whose tests have known gaps."""
