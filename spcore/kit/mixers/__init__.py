"""Building blocks for token mixers other than attention: causal convolutions and recurrences."""
