"""Ranks, layouts of tokens over them, and differentiable collectives. Nothing here knows about attention."""
