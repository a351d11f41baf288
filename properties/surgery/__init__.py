"""The properties of the `surgery` contract: one test for each clause, with its sentence as the docstring."""
