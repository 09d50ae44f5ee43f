"""`UnorderedLoader`. docs/architecture.md follows one batch through these files."""
