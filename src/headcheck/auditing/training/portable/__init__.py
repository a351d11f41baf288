"""The checks of a training run, written so that a reproduction script can be cut from their source.

Nothing here imports the rest of headcheck. Each top-level name is unique, and is imported by `from`.
"""
