"""The attention function and the mask function that transformers calls in a split model."""
