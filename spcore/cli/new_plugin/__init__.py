"""`spcore new-plugin`: writes a plugin's first files."""
