"""Work out how a model is called, as a Python expression such as `model(x=ids, lengths=lengths)`."""
