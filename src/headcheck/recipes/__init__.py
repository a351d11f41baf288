"""The references at work: fine-tuning, the policy head, and comparing heads."""
