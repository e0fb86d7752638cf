"""Rules for one GPU kernel, from its counters or from what its compiler says."""
