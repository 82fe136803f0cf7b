"""The towers beside a decoder, which are split by token, or else by sample, or else run whole."""
