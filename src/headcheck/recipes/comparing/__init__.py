"""headcheck compare: the tabular heads, trained and scored under one protocol."""
