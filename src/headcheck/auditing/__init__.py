"""Finding the known faults of heads in a model that somebody else wrote. `api.audit` is the way in."""
