"""Property-based verification and mutation testing for fine-tuning heads."""

__version__ = "0.1.0"
