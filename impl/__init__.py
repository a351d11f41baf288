"""The PyTorch references and the blocks that they are built from."""
