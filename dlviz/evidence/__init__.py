"""Collects what `audit` needs while a loader is traced. It only reads, and its work is bounded."""
