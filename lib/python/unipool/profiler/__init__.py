"""Who allocated the memory: now (holders, sites, tags), or over a run (traces)."""
