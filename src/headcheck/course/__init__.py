"""An assignment, and the questions asked of it: verify, mutate and check, with hints and stubs."""
