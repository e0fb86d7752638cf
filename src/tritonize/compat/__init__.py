"""Private torch and Triton APIs, kept in one place so that an upgrade has one place to break."""
