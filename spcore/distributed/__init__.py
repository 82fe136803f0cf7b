"""Ranks, layouts of tokens over them, and differentiable exchanges. Nothing here knows about attention."""
