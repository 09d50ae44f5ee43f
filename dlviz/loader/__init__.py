"""`UnorderedLoader`. docs/architecture.md shows how the files here fit together."""
