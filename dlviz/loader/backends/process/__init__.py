"""Worker processes, and the queue and memory that they share. Start at `pool.py`."""
