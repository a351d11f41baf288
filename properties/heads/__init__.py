"""The properties of the `heads` contract: one test for each clause, with its sentence as the docstring."""
