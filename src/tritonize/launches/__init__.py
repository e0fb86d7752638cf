"""A candidate's launches: record them, interpret them, compile them for any GPU."""
