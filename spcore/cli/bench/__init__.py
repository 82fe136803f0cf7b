"""`spcore bench`: measures a step."""
