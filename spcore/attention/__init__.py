"""Exact attention over tokens that are split across ranks. Nothing here knows about models."""
