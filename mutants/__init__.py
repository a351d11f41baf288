"""Curated faults: small patches on each reference, kept as TOML files."""
