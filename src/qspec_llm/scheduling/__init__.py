"""Which sequences run in a round, and in which pages. Integers only, no tensors."""
