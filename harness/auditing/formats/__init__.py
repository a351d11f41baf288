"""The formats of an audit's report. Each is a pure function from the JSON report to text."""
