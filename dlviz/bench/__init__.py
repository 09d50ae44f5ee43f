"""Loaders side by side on the same work. Run `python -m dlviz.bench --help`."""
