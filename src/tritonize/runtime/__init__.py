"""The code that generated files carry. Each gets a copy of the definitions that it uses.

These modules share one namespace once copied, and import only torch, triton and the standard
library. Their annotations are left behind.
"""
