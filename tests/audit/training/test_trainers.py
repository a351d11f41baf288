"""What the checks of a Trainer pass, warn of and leave unchecked. `runs.py` has the planted faults."""

import queue

import peft
import pytest
import setups
import torch
import transformers
from runs import FAULTY, batch_mean, dividing, in_batch_negatives, spoiling, undivided, with_loss

import headcheck


def test_a_correct_run_passes_every_check_that_applies(audit):
    def make():
        lora = peft.LoraConfig(r=4, lora_dropout=0.1)
        torch.manual_seed(0)
        options = {"accumulation": 4, "num_train_epochs": 1, "bf16": True}
        return setups.trl_trainer("SFT", "completion", parts={"peft_config": lora}, **options)

    report = audit(make)
    assert report and not report["warnings"]
    assert [entry["check"] for entry in report["skipped"] if entry["applies"]] == []


def test_the_size_of_a_wrong_scale_is_reported_against_the_noise(audit):
    entry = audit(undivided, only=["accumulation"])["findings"][0]
    assert entry["measure"]["error"] == pytest.approx(2, rel=0.1)
    assert 0 < entry["measure"]["noise"] < entry["measure"]["tolerance"] <= 1e-3


@pytest.mark.parametrize("fault", ["accumulation-scale", "padding-labelled", "setup-not-seeded"])
def test_a_script_fails_with_the_fault_and_passes_without(fault, audit, reproduces):
    check, make = FAULTY[fault]
    entry = next(e for e in audit(make, only=[check])["findings"] if e["fault"] == fault)
    assert reproduces(entry, make)
    assert not reproduces(entry, lambda: setups.language_model(accumulation=3))


def test_accumulation_that_the_run_does_not_use_only_warns(faults):
    assert faults(dividing(), "accumulation", "warnings") == ["accumulation-weighting"]


def test_in_batch_negatives_only_warn(faults):
    assert faults(in_batch_negatives, "accumulation", "warnings") == ["accumulation-coupled-loss"]


def test_randomness_that_cannot_be_switched_off_is_no_finding(audit):
    def noisy(outputs, labels, num_items_in_batch):
        return batch_mean(outputs, labels) * torch.rand(())

    report = audit(with_loss(noisy, accumulation=3), only=["accumulation"])
    assert not report["findings"] and not report
    assert "still differ" in report["unchecked"][0]


def test_stock_dpo_agrees_with_its_formula(faults):
    assert faults(lambda: setups.trl_trainer("DPO", "chat pairs"), "objective") == []


def test_grpo_runs_on_stand_ins_and_calls_no_reward_function(audit):
    trainer, calls = setups.online(accumulation=2), queue.Queue()  # a list would be put back
    trainer.reward_funcs = [lambda **named: calls.put(named)]
    report = audit(trainer, require=["accumulation", "company"], only=["accumulation", "company"])
    assert report and calls.empty()


def test_a_wrong_merge_names_the_layers_that_are_not_the_oracles(audit):
    shown = audit(spoiling("merge"), only="merge").findings[0]["counterexample"]
    assert len(shown["layers whose weight is not W + scale B A"]) == 4
    tied = setups.adapted(config={"tie_word_embeddings": True}, target_modules=["embed_tokens", "q_proj"])
    shown = audit(tied, only="merge").findings[0]["counterexample"]
    assert shown["layers whose weight is not W + scale B A"] == []


def test_a_bare_adapter_is_rescaled_too(faults, monkeypatch):
    def forgets_the_root(self, adapter, scale):
        self.scaling[adapter] = scale * self.lora_alpha[adapter] / self.r[adapter]

    assert faults(setups.adapted(use_rslora=True).model, "rescale") == []
    monkeypatch.setattr(peft.tuners.lora.LoraLayer, "set_scale", forgets_the_root)
    assert faults(setups.adapted(use_rslora=True).model, "rescale") == ["rescale-changes-output"]


def test_an_adapter_that_changes_its_base_is_loaded_onto_the_original(faults):
    assert faults(lambda: setups.adapted(init_lora_weights="pissa").model, "round-trip") == []


def test_checks_that_need_the_factory_are_listed_as_not_run():
    report = headcheck.audit(setups.trl_trainer("SFT", "text"), only=["seed", "ranks", "raw-data", "labels"])
    assert report["unchecked"][0].startswith("raw-data, ranks, seed: it needs the function that builds")


def test_packing_is_checked_where_the_head_calls_the_decoder_itself(audit):
    def make():
        collator, sizes = transformers.DataCollatorWithFlattening(), {"ffn_dim": 48}
        return setups.language_model("OPTForCausalLM", collator=collator, config=sizes)

    assert "packing" not in {entry["check"] for entry in audit(make, only=["packing"])["skipped"]}


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_that_trains_tokens_merges_without_a_finding(audit, tied):
    trainer = setups.adapted(config={"tie_word_embeddings": tied}, trainable_token_indices=[5, 6])
    report = audit(trainer, only=["merge", "round-trip"])
    assert report["findings"] == []
    assert not {"merge", "round-trip"} & {entry["check"] for entry in report["skipped"]}


def test_a_callback_by_which_a_library_clears_gradients_is_kept(faults):
    trainer, uncleared = setups.sentence_softmax(), []
    found = faults(trainer, "optimizer")
    trainer.loss.register_forward_pre_hook(
        lambda loss, _: uncleared.append(loss.classifier.weight.grad is not None)
    )
    trainer.train()
    assert bool(found) == any(uncleared)


def test_a_table_of_positions_that_is_given_the_ids_is_no_lookup_of_them(audit):
    import hunt

    assert audit(hunt.RUNS["seq2seq_bart"], only="windows")


def test_a_mixture_of_experts_that_gives_its_routers_loss_is_saved_and_generates(audit):
    config = {"num_key_value_heads": 2, "num_local_experts": 2, "output_router_logits": True}
    trainer = setups.language_model("MixtralForCausalLM", config=config)
    assert (report := audit(trainer, only="round-trip", require="round-trip,generation")), str(report)
