"""How queries and keys move between ranks: Ulysses, the ring, and their hybrid."""
