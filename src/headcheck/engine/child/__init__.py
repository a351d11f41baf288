"""What runs in the process of the code under test. It records; it never judges."""
