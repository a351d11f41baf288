"""Generated mutants: made from the source, hunted by the engine, and judged as a CI gate."""
