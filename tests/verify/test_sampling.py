"""What the comparison of distributions allows for rounding."""

import torch
import torch.nn.functional as F

from tritonize.verify.sampling import disagreement


def test_tf32s_error_is_no_bias_where_it_is_allowed():
    torch.manual_seed(0)
    actual, expected = (F.dropout(torch.tensor([0.7, 1.1]).expand(640, 2), 0.1) for _ in range(2))
    assert "its mean is higher" in disagreement(actual * 1.0003, expected)
    assert disagreement(actual * 1.0003, expected, allowed=2**-7) is None
    assert "its mean is higher" in disagreement(actual * 1.05, expected, allowed=2**-7)
