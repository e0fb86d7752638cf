"""Run a command under the profiler that fits it."""
