"""Recording what a loader did, and reasoning about it. Nothing here draws."""
