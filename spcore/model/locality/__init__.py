"""The means by which `guard` finds out whether a module treats each token by itself."""
