"""The state of a GPU, the checks on it, and the loop that drives its waves."""
