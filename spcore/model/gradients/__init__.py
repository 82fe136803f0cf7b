"""Averages each gradient over the group, unless a wrapper does so."""
