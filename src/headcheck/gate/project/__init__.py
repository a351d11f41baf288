"""What the gate works on: a project's modules, tests and files."""
