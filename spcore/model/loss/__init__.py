"""The LM head and the loss on the shard, with logits that exist only a tile at a time."""
