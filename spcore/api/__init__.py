"""The functions that users call. `spcore` exports them."""
