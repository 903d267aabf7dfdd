import math

import pytest

from dsv4_jax import SamplingParams


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"temperature": "1"},
        {"top_p": 0},
        {"top_p": 1.1},
        {"top_k": -2},
        {"top_k": 1.5},
        {"min_p": 2},
        {"seed": 0.5},
        {"presence_penalty": 3},
        {"frequency_penalty": -3},
        {"repetition_penalty": 0},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: math.nan}},
        {"logit_bias": [1]},
        {"allowed_token_ids": []},
        {"bad_words": [" "]},
        {"bad_words": [5]},
        {"truncate_prompt_tokens": 0},
        {"truncate_prompt_tokens": -2},
        {"priority": 0.5},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"stop": ""},
        {"stop": [5]},
        {"stop": "a", "detokenize": False},
        {"stop_token_ids": 5},
        {"logprobs": -2},
        {"prompt_logprobs": True},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SamplingParams(**options)


def test_a_field_that_is_not_honoured_is_refused():
    with pytest.raises(TypeError, match="best_of"):
        SamplingParams(best_of=2)


def test_a_seed_of_minus_one_is_no_seed():
    assert SamplingParams(seed=-1) == SamplingParams()


def test_one_stop_string_is_a_list_of_one():
    assert SamplingParams(stop="END").stop == ["END"]
