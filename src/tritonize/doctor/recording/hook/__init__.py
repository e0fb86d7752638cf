"""What runs inside the user's Python, which may be older than ours and lack tritonize.

It is loaded under another name, so it imports only the standard library and, relatively, itself.
"""
