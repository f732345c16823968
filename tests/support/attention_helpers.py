import contextlib

import torch
import torch.nn.functional as F
from helpers import DEVICE, exact, only_ours, poisoned, randn
from torch.nn.attention import SDPBackend, sdpa_kernel


def qkv(batch, heads, queries, keys, head_dim, dtype=torch.float32, key_heads=None, value_dim=None):
    shapes = [(heads, queries, head_dim), (key_heads or heads, keys, head_dim)]
    shapes += [(key_heads or heads, keys, value_dim or head_dim)]
    return [randn(batch, *shape, dtype=dtype) for shape in shapes]


def some_mask(*shape):
    return torch.rand(shape, device=DEVICE) < 0.7


def step(function, tensors, grad, **options):
    """The output, and the gradient of each floating-point tensor."""
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    out = function(*leaves, **options)
    wanted = [t for t in leaves if t.requires_grad]
    return out.detach(), *torch.autograd.grad(out, wanted, grad.to(out.dtype))


def assert_near(result, answer):
    """Weights are rounded to the dtype before they multiply, which costs each row a few units in
    the last place of its largest element."""
    assert result.shape == answer.shape
    unit = max(torch.finfo(result.dtype).eps, 2e-5)
    scale = answer.abs().amax(-1, keepdim=True) + answer.square().mean().sqrt() + 0.05
    assert ((result - answer).abs() <= 2.5 * unit * scale).all()


def check(*tensors, grad=None, reference=exact, **options):
    """Runs both passes on our kernels, and compares them with the math backend in float64."""
    attend = F.scaled_dot_product_attention
    with sdpa_kernel(SDPBackend.MATH):
        wide = [reference(t) if t.is_floating_point() else t for t in tensors]
        if grad is None:
            grad = torch.randn_like(attend(*wide, **options)).to(tensors[0].dtype)
        answers = step(attend, wide, grad, **options)
    with only_ours() as trace, poisoned():
        results = step(attend, tensors, grad, **options)
    passes = [call.op for call in trace.calls if call.family == "attention"]
    assert [op.endswith("backward") for op in passes] == [False, True]
    assert not any(call.copies for call in trace.calls)
    for result, answer in zip(results, answers, strict=True):
        assert_near(result, answer)
    return results, trace


@contextlib.contextmanager
def seeded(seed):
    with torch.random.fork_rng([0] * (DEVICE == "cuda")):
        torch.manual_seed(seed)
        yield
