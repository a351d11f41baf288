"""Say how a survivor behaves differently from the original."""
