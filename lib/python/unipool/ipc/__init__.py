"""IPC: another process on this machine maps the pool's memory, with no copy."""
