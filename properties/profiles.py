"""How many examples Hypothesis draws for a property, beside its fixed corners."""

PROFILES = {"default": 25, "deep": 500}
