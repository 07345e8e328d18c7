"""The state of a card, the checks on it, and the loop that drives its waves."""
