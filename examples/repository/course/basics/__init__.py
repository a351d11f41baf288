"""Building blocks of a language model, on lists of floats."""
