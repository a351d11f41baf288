"""What the reference and its blocks do where the contract leaves an implementation free."""

import json
import tempfile

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headcheck import impl
from headcheck.impl import files, heads
from headcheck.properties.strategies import FixedEncoder

HEAD = {"dim": 2, "classes": ["a", "b"], "W": [[0, 0], [1, 2]], "b": [0, -1], "threshold": 0.5}


def bert(dropout=0.0):
    return impl.BertEncoder(impl.BertConfig(50, 4, 16, 2, 1, 8, dropout))


def test_new_linear_and_new_embedding_draw_uniform_weights_within_their_bounds():
    model = bert()
    for weight, bound in [(model.tok_emb.weight, 0.035), (model.layers[0].ff_in.weight, 16**-0.5)]:
        assert [weight.min().item(), weight.max().item()] == pytest.approx([-bound, bound], rel=0.1)


def test_as_rng_takes_seed_zero_for_none():
    default, zero = (heads.RewardHead(nn.Identity(), 4, rng).score.weight for rng in (None, 0))
    assert torch.equal(default, zero)


def test_below_takes_the_whole_range():
    assert impl.PCG32(1).below(2**32) == impl.PCG32(1).next_u32()


def test_check_sizes_takes_the_deepest_config():
    assert impl.GPTConfig(7, 4, 4, 2, 1024, 8).n_layers == 1024


def test_BertEncoder_drops_embeddings_attention_and_each_BertLayer_output():
    model = bert(dropout=1.0).train()
    layer, x = model.layers[0], torch.linspace(-1, 1, 32).reshape(1, 2, 16) ** 3
    assert not model([[1, 2]]).any()
    assert not layer.attn(x, torch.ones(2, 2, dtype=torch.bool)).any()
    assert torch.equal(layer(x, None), layer.ff_norm(layer.attn_norm(x)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_as_float64_takes_embeddings_straight_from_a_model(dtype):
    embeddings = torch.tensor([[3.0, 4.0]], dtype=dtype, requires_grad=True)
    np.testing.assert_array_equal(heads.head_probs(HEAD, embeddings), heads.head_probs(HEAD, [[3, 4]]))


def test_unit_rows_of_the_largest_floats():
    np.testing.assert_array_equal(heads.head_probs(HEAD, [[1.5e308] * 2]), heads.head_probs(HEAD, [[1, 1]]))


def test_cross_entropy_of_nothing_backpropagates_zeros():
    clf = heads.TokenClassifier(FixedEncoder(torch.ones(1, 1, 2)), 2, 2)
    clf([[0]], labels=[[-100]])[1].backward()
    assert not clf.classifier.weight.grad.any()


def test_train_classifier_and_predict_serve_a_token_head():
    labels = [[0, 1, 1], [1, 0, 0]]
    clf = heads.TokenClassifier(FixedEncoder(torch.eye(2)[torch.tensor(labels)]), 2, 2)
    heads.train_classifier(clf, clf.backbone.ids, labels, 10, 2, 0.5, 0)
    assert heads.predict(clf, clf.backbone.ids).tolist() == labels


def test_train_classifier_leaves_a_frozen_weight_s_gradient_alone():
    clf = heads.SequenceClassifier(FixedEncoder(torch.ones(2, 1, 2)), 2, 2)
    clf.classifier.bias.requires_grad_(False).grad = torch.ones(2)
    heads.train_classifier(clf, clf.backbone.ids, [0, 1], 1, 2, 0.5, 0)
    torch.testing.assert_close(clf.classifier.bias.grad, torch.ones(2))


def test_predict_of_no_rows_is_int64():
    found = heads.predict(heads.SequenceClassifier(nn.Identity(), 2, 2), np.zeros((0, 3), dtype=int))
    assert (found.shape, found.dtype) == ((0,), np.int64)


class Accelerator(TorchFunctionMode):
    """The meta device as a second device: it passes checks of its values, and mixes with no other."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        on_meta = {x.is_meta for x in args if isinstance(x, Tensor)}
        assert len(on_meta) < 2, f"{func.__name__} mixes devices"
        if on_meta == {True} and func in (Tensor.all, Tensor.any):
            return torch.tensor(func is Tensor.all)
        if on_meta == {True} and func is Tensor.__getitem__ and isinstance(args[1], Tensor):
            return args[0].flatten(0, 1)  # a mask that keeps everything
        return func(*args, **kwargs or {})


def test_real_tokens_and_labels_follow_the_states_to_their_device():
    def backbone(ids, token_type_ids, attn_mask):
        return torch.empty(1, 2, 4, device="meta")

    for clf, labels in [
        (heads.SequenceClassifier(backbone, 4, 2, "mean").to("meta"), [1]),
        (heads.TokenClassifier(backbone, 4, 2).to("meta"), [[1, 0]]),
    ]:
        with Accelerator():
            _, loss = clf([[0, 1]], attn_mask=[[1, 1]], labels=labels)
        assert loss.is_meta


def test_LoRALinear_by_itself_freezes_its_base_and_starts_at_zero():
    layer = impl.LoRALinear(nn.Linear(3, 2), 1, 1.0)
    assert impl.trainable_fraction(layer.base) == 0
    assert not layer.lora_B.weight.any()


def test_LoRALinear_take_principal_part_splits_it_evenly_between_A_and_B():
    base = nn.Linear(4, 3).double()
    base.weight.data = torch.tensor(np.random.default_rng(0).normal(size=(3, 4)))
    U, S, Vh = np.linalg.svd(base.weight.data.numpy())
    layer = impl.LoRALinear(base, 2, 8.0, "pissa")
    A, B = layer.lora_A.weight.data.numpy(), layer.lora_B.weight.data.numpy()
    np.testing.assert_allclose(4 * B @ A, U[:, :2] * S[:2] @ Vh[:2], atol=1e-12, rtol=0)
    np.testing.assert_allclose(A @ A.T, B.T @ B, atol=1e-12, rtol=0)


def test_take_principal_part_of_a_tall_weight_makes_no_square_of_its_height():
    sizes = []

    class Sizes(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            parts = result if isinstance(result, tuple) else [result]
            sizes.extend(part.numel() for part in parts if isinstance(part, Tensor))
            return result

    with Sizes():
        impl.LoRALinear(nn.Linear(2, 50), 1, 1.0, "pissa")
    assert max(sizes) == 2 * 50


def test_logistic_regression_fit_of_no_steps_is_zero():
    assert impl.logistic_regression_fit([[1], [2]], [0, 1], 1.0, iters=0).tolist() == [0, 0]


def test_logistic_regression_fit_stops_at_once_when_zero_is_the_optimum(monkeypatch):
    solve, calls = np.linalg.solve, []
    monkeypatch.setattr(np.linalg, "solve", lambda *system: calls.append(system) or solve(*system))
    assert impl.logistic_regression_fit([[0], [0]], [0, 1], 1.0).tolist() == [0, 0]
    assert len(calls) == 1


def test_ece_puts_no_confidence_in_the_first_bin():
    assert impl.ece([[0, 0], [0.25, 0]], [0, 1], bins=2) == (1 - 0.25) / 2


def test_json_bytes_are_indented_for_a_reader(tmp_path):
    heads.export_linear_head(HEAD, "embedder", tmp_path / "head.json")
    text = (tmp_path / "head.json").read_text()
    assert text == json.dumps(json.loads(text), indent=2) + "\n"


def test_write_files_touches_no_other_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "another disk"))
    for data in (b"old", b"new"):
        files.write_files(tmp_path / "out", {"a": data, "b": data})
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "b", "out"]


def test_write_files_takes_back_every_file_before_the_one_that_fails(tmp_path):
    (tmp_path / "c").mkdir()
    with pytest.raises(OSError):
        files.write_files(tmp_path, dict.fromkeys("abc", b""))
    assert [path.name for path in tmp_path.iterdir()] == ["c"]
