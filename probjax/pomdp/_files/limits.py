"""The largest models that are read, so that a few bytes cannot ask for all the memory."""

# States times actions.
MAX_PAIRS = 2**23
# Entries in one of the model's arrays, zeros and padding included.
MAX_ARRAY = 2**26
# Cells that `*`, `uniform`, `identity` and `reset` may add to those that a table spells out.
MAX_EXPANSION = 2**25
