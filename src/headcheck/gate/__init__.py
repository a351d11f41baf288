"""Generated mutants: made from the source, run by the engine, and judged as a CI gate."""
