"""The plugin host: the four hooks, and the registry that asks the plugins. It imports no torch."""
