"""Finding known faults in a model, a function or a training run that somebody else wrote."""
