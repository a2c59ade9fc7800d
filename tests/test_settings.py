import math
from typing import Annotated, Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.settings import (
    ConfigError,
    Count,
    Fraction,
    Natural,
    Positive,
    ProperFraction,
    Range,
    parse_value,
)


@pytest.mark.parametrize(
    ("kind", "value", "wanted"),
    [
        (Count, " 2k", 2000),
        (Count, 2e3, 2000),
        (Count, np.int64(7), 7),
        (Natural, "999999999999999999", 10**18 - 1),
        (Positive, ".5", 0.5),
        (Positive, 3, 3.0),
        (Fraction, np.float32(0.5), 0.5),
        (Count | Literal["auto"], "4", 4),
        (Count | Literal["auto"], "AUTO", "auto"),
        (bool | Literal["auto"], "False", False),
        (Count | None, None, None),
        (str | None, "null", "null"),
        (str, "caf\udce9.txt", "caf\udce9.txt"),  # a file name that is not UTF-8
        (tuple[str, ...], "[a, 'B', 3]", ("a", "B", "3")),
        (tuple[str, ...], ["a b"], ("a b",)),
        (tuple[Positive, ...], "0.7,.3", (0.7, 0.3)),
    ],
)
def test_values_as_people_type_them(kind, value, wanted):
    parsed = parse_value("key", kind, value)
    assert (parsed, type(parsed)) == (wanted, type(wanted))


@pytest.mark.parametrize(
    ("kind", "value", "description"),
    [
        (Count, True, "a whole number of at least 1"),
        (Count, 10**30, "a whole number of at least 1"),
        (Count, None, "a whole number of at least 1"),
        (Count | None, "null", "a whole number of at least 1"),
        (Count | Literal["auto"], 2.5, 'a whole number of at least 1 or "auto"'),
        (Positive, True, "a number above 0"),
        (Annotated[float, Range(0)], "inf", "a number of at least 0"),
        (ProperFraction, 1, "a number of at least 0 and below 1"),
        (bool, "yes", "true or false"),
        (str, 3, "text"),
        (tuple[str, ...], ["a", 1], "a list of words"),
        (tuple[Positive, ...], "1,0", "a list, each item a number above 0"),
    ],
)
def test_a_refusal_says_what_is_allowed(kind, value, description):
    with pytest.raises(ConfigError) as refusal:
        parse_value("key", kind, value)
    assert str(refusal.value) == f"key must be {description}, not {value!r}."


@given(st.floats() | st.sampled_from([0.0, 1.0, math.nan]), st.booleans(), st.booleans())
def test_a_range_takes_exactly_the_numbers_in_it(number, open_low, open_high):
    kind = Annotated[float, Range(0, 1, open_low, open_high)]
    if 0 < number < 1 or (number == 0 and not open_low) or (number == 1 and not open_high):
        assert parse_value("key", kind, repr(number)) == number
    else:
        with pytest.raises(ConfigError):
            parse_value("key", kind, repr(number))
