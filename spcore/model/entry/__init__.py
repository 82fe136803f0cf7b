"""Where spcore takes hold of a model, and where each call of it begins and ends."""
