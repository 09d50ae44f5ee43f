"""One verdict on every loader of a run, as text, JSON or a page."""
