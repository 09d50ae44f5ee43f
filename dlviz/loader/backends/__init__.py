"""Where tasks run. `base.Backend` is all that the dispatcher knows of that."""
