import pytest

from headcheck import api


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.compare(seeds=0), "--seeds: 0 is not a whole number"),
        (lambda: api.compare(steps=1.5), "--steps: 1.5 is not a whole number"),
        (lambda: api.finetune(lr=float("nan")), "--lr: nan is not a number"),
        (lambda: api.finetune(batch_size=True), "--batch-size"),
        (lambda: api.finetune(freeze="most"), "--freeze: 'most' is not one of head"),
        (lambda: api.finetune(lora=8, freeze="head"), "at most one"),
        (lambda: api.finetune(lora="r=x"), "--lora"),
        (lambda: api.policy_conform("head.json", "./scorer"), "a list of words"),
        (lambda: api.policy_fit("a.csv", out="head.json", threshold="high"), "--threshold"),
    ],
)
def test_a_keyword_is_refused_as_its_flag_is(call, message):
    with pytest.raises(api.HeadcheckError, match=message):
        call()
