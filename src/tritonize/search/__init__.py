"""Generate, tune, check and time; then write the file."""
