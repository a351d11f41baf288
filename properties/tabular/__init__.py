"""The properties of the `tabular` contract."""
