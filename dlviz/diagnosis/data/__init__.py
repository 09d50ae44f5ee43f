"""The checks of `audit`."""
