"""The formats of a run's report. Each is a pure function from the JSON report to text."""
