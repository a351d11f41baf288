"""Draft an assignment from a reference and its tests, with mutants drawn from the generated ones."""
