import pytest
import torch

NEEDS_A_CARD = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_A_CARD)], ids=["interpreter", "cuda"])
def device(request):
    """Where the kernels run."""
    from ..impl.without_a_card import interpreted

    if request.param == "cuda":
        yield "cuda"
    else:
        with interpreted():
            yield "cpu"
