"""Reports. A result becomes a JSON document, cut to the hint level; every other format is drawn from that."""
