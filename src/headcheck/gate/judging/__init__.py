"""Get each mutant's verdict, and decide whether the run passes."""
