import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qspec_llm.core import arithmetic


@given(st.floats(-700, 700), st.floats(1e-300, 1e300), st.floats(-1, 1))
def test_they_agree_with_libm_to_its_last_place(x, positive, exponent):
    for found, wanted in (
        (arithmetic.exp(x), math.exp(x)),
        (arithmetic.log(positive), math.log(positive)),
        (arithmetic.power(positive, exponent), positive**exponent),
    ):
        assert abs(found - wanted) <= math.ulp(wanted)


@pytest.mark.parametrize("name", ["exp", "log"])
def test_arrays_and_their_edges_come_out_as_numpy_has_them(name):
    x = np.float32([[0, 1, -1e30, 1e30], [np.inf, -np.inf, np.nan, 1e-44]])
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(x.astype(np.float64))
    np.testing.assert_allclose(getattr(arithmetic, name)(x), wanted, rtol=1e-15, strict=True)
