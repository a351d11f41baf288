"""Reuse results while nothing that their runs were seen to read has changed.

`child/observing.py` records what a run reads, in the terms of `dependencies.py`. `stamps.py` says what each
of those is now, `journal.py` keeps results beside their stamps, and `reuse.py` is what callers use.
"""
