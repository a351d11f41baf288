"""The checks, one file for each topic, each check beside the faults that it can name."""
