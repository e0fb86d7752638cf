"""Bring in what `tritonize tune ops` has measured."""

import functools
import warnings

import triton

from tritonize.records.tuned_ops import DamagedTableError, NewerTableError, read_table, table_path
from tritonize.runtime.launcher import TUNED


@functools.cache
def load_tuned() -> None:
    """Only the first call does anything. What the program has put in the table itself stays."""
    try:
        entries = read_table(table_path(), triton.__version__).entries()
    except (DamagedTableError, NewerTableError, OSError) as error:
        warnings.warn(f"tritonize.ops uses its built-in configurations: {error}", stacklevel=2)
    else:
        TUNED.update(entries | TUNED)
