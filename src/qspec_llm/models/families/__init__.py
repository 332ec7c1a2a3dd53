"""One file for each architecture. Its `TYPES` maps each model_type to what builds the Program."""
