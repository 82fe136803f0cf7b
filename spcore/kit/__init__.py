"""What plugin authors touch: what they declare, and what their code is handed while a layer runs."""
