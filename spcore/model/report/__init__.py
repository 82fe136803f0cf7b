"""What a model's calls have done, for the log and for `explain`."""
