"""Any text is a quantity, a duration or a ValueError. test_any_object.py compares quantities with the API server's.

FUZZ_RUNS sets the number of examples.
"""

import math
import os
from fractions import Fraction

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from joiner.model.k8s.quantities import MAX_AMOUNT, parse_duration, parse_thousandths, saturated_thousandths

fuzzed = settings(max_examples=int(os.environ.get("FUZZ_RUNS") or 100))
NUMBERS = st.from_regex(r"[0-9]{1,25}(\.[0-9]{1,25})?", fullmatch=True)
SCALES = {"": 1, "n": Fraction(1, 10**9), "m": Fraction(1, 1000), "k": 1000, "E": 10**18, "Ki": 2**10, "Ei": 2**60}
SCALES |= {"e3": 1000, "E+02": 100, "e-30": Fraction(1, 10**30), "e99": 10**99}
SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": Fraction(1, 1000)}


@fuzzed
@given(st.text() | st.text("0123456789.+-eEKiMGnumhs_ \n٣²", max_size=12))
@example(text="-")
@pytest.mark.parametrize("parse", [parse_thousandths, saturated_thousandths, parse_duration])
def test_any_text_gives_an_amount_or_says_how_to_write_one(parse, text):
    try:
        outcome = parse(text)
    except ValueError as error:
        outcome = str(error)

    assert ", as in " in outcome if isinstance(outcome, str) else 0 <= outcome < math.inf


@fuzzed
@given(NUMBERS, st.sampled_from(list(SCALES)))
def test_a_quantity_is_exact_and_rounded_up(number, suffix):
    exact = math.ceil(Fraction(number) * SCALES[suffix] * 1000)

    assert parse_thousandths(number + suffix) == exact
    assert saturated_thousandths(number + suffix) == min(exact, MAX_AMOUNT * 1000)


@fuzzed
@given(st.lists(st.tuples(NUMBERS, st.sampled_from(list(SECONDS))), min_size=1))
def test_a_duration_is_the_sum_of_its_parts(parts):
    exact = sum(Fraction(number) * SECONDS[unit] for number, unit in parts)

    assert parse_duration("".join(map("".join, parts))) == pytest.approx(float(min(exact, 2**63 // 10**9)))


@pytest.mark.parametrize("parse", [parse_thousandths, saturated_thousandths, parse_duration])
@pytest.mark.parametrize("part", ["1", "1.", "1m", "1.1ms", "1e"])
def test_text_as_long_as_an_annotation_is_refused_in_a_short_message(parse, part):
    with pytest.raises(ValueError, match=r"^.{,200}$"):
        parse(part * (256_000 // len(part)) + "!")
