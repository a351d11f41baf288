"""The checks. Each takes the subject, and gives findings or a few words on what it saw, or raises Skip."""
