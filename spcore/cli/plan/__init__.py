"""`spcore plan`: predicts a step's memory and traffic without running it."""
