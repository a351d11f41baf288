"""Find the mutants of a project, and choose those to run."""
