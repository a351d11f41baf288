"""The gate's report, and each format of it."""
