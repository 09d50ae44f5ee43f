"""Which indices go to which rank. `sharded` holds what the three samplers have in common."""
