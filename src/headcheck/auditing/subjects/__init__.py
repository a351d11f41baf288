"""What can be audited, and how it is loaded and called."""
