"""Says what slows a run down."""
