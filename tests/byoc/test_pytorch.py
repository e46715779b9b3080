"""`torch.compile(backend="byoc")`, and PyTorch's programs as models."""

import gc
import weakref

import numpy as np
import pytest

import byoc

torch = pytest.importorskip("torch", reason="needs PyTorch: pip install '.[torch]'")
nn = torch.nn
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The reports of the builds that `torch.compile` makes."""
    reports = []

    def recorded(*arguments, **options):
        artifact = byoc.partition_and_build(*arguments, **options)
        reports.append(artifact.report)
        return artifact

    monkeypatch.setattr("byoc.pytorch.graph.partition_and_build", recorded)
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad():
        yield reports


def compiled(net, dynamic=None, **options):
    return torch.compile(
        net, backend="byoc", dynamic=dynamic, options={"fallback": None, **options}
    )


def agree(fast, net, *inputs):
    torch.testing.assert_close(fast(*inputs), net(*inputs), rtol=1e-4, atol=1e-5)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1, bias=False)
        self.norm, self.head = nn.BatchNorm2d(8), nn.Linear(8, 5)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = self.first(x).relu_()
        x = (x + self.norm(self.second(x))).relu_()
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(20, 16), layer)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (Residual, lambda n: torch.randn(n, 3, 2 * n + 4, 3 * n + 5)),
        (encoder, lambda n: torch.randint(20, (n, 2 * n + 3))),
    ],
)
def test_one_build_serves_three_sizes_and_a_target_takes_regions(builds, make, draw):
    net = make().eval()
    fast = compiled(net, dynamic=True, targets=["json:ops=Conv+MatMul"])
    for n in (2, 4, 7):
        agree(fast, net, draw(n))
    (report,) = builds
    assert {region.target for region in report.regions} == {"json", "llvm"}


def test_the_fused_layers_of_torch_nn_keep_their_masks_and_weights():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True).eval()
    padding = torch.tensor([[False] * 3, [False, True, True]])

    def net(x):
        y = layer(x, src_key_padding_mask=padding)
        return layer.self_attn(y, y, y, attn_mask=torch.ones(3, 3, dtype=torch.bool).triu(1))

    agree(compiled(net), net, torch.randn(2, 3, 8))


def test_graph_breaks_mutations_aliases_and_integers(builds):
    def work(x, y, shift):
        z = (x * 2).t()
        torch._dynamo.graph_break()
        y.add_(z.sum() + shift)
        return z[1:], y, (z + 1).t(), x.shape[0] * shift

    fast = compiled(work, dynamic=True)
    for rows, shift in [(3, 5), (6, 7)]:
        x, mine, theirs = torch.randn(rows, 4), torch.ones(2), torch.ones(2)
        got, expected = fast(x, mine, shift), work(x, theirs, shift)
        torch.testing.assert_close(got, expected, check_stride=True)
        assert got[1] is mine
    assert len(builds) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda net, _: net.weight.data.mul_(2),
        lambda net, _: setattr(net.weight, "data", torch.randn(3, 4)),
        lambda net, _: net.load_state_dict(nn.Linear(4, 3).state_dict()),
        lambda _, shared: shared.fill(9),
    ],
    ids=["through data", "swapped", "loaded", "through numpy"],
)
def test_a_changed_weight_is_never_stale(builds, change):
    net, x = nn.Linear(4, 3), torch.randn(2, 4)
    shared, fast = net.bias.detach().numpy(), compiled(net)
    agree(fast, net, x)
    agree(fast, net, x)
    assert len(builds) == 1
    change(net, shared)
    agree(fast, net, x)


def test_a_weight_that_keeps_changing_becomes_an_input(builds):
    net, x = nn.Linear(4, 3), torch.randn(2, 4)
    fast = compiled(net)
    for _ in range(7):
        net.bias.add_(1)
        agree(fast, net, x)
    assert len(builds) == 4


def test_modules_that_share_a_graph_keep_their_own_weights_and_can_die(builds):
    nets, x = [nn.Linear(4, 3), nn.Linear(4, 3)], torch.randn(2, 4)
    fast = compiled(lambda net, x: net(x))
    for net in nets * 2:
        torch.testing.assert_close(fast(net, x), net(x))
    assert len(builds) == 2
    weight = weakref.ref(nets.pop().weight)
    del net
    gc.collect()
    assert weight() is None


def test_it_runs_with_autograd_on_and_says_that_it_cannot_train():
    net, x = nn.Linear(4, 3), torch.randn(2, 4)
    with torch.enable_grad():
        y = compiled(net)(x)
        torch.testing.assert_close(y, net(x))
        with pytest.raises(byoc.UnsupportedError, match="cannot train"):
            y.sum().backward()


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_a_norm_in_training_mode_uses_and_tracks_the_statistics_of_its_input(kind):
    mine, theirs = (kind(4, affine=True, track_running_stats=True) for _ in range(2))
    fast = compiled(mine, dynamic=True)
    for x in (torch.randn(3, 4, 5), torch.randn(6, 4, 7)):
        torch.testing.assert_close(fast(x), theirs(x))
        torch.testing.assert_close(mine.state_dict(), theirs.state_dict())


def test_complex_tensors_enter_and_leave():
    turns = torch.randn(5, dtype=torch.complex64)
    weight = nn.Parameter(turns + 1)

    def work(x, turns):
        return torch.fft.rfft(x) * turns * weight

    fast, x = compiled(work), torch.randn(2, 8)
    agree(fast, work, x, turns)
    agree(fast, work, x, turns.conj())


def test_random_numbers_follow_pytorch_s_seed():
    fast, x = compiled(torch.rand_like), torch.zeros(8)
    torch.manual_seed(1)
    first, second = fast(x), fast(x)
    torch.manual_seed(1)
    assert torch.equal(fast(x), first)
    assert not torch.equal(first, second)


def test_a_wrong_option_is_named():
    with pytest.raises(Exception, match="a build has no option 'target'"):
        compiled(torch.sin, target="json")(torch.ones(2))


def test_exported_programs_are_models():
    net, x = nn.Linear(4, 3).eval(), torch.randn(5, 4)
    rows = {"input": {0: torch.export.Dim("rows")}}
    program = torch.export.export(net, (torch.randn(2, 4),), dynamic_shapes=rows)
    for model in (program, torch.onnx.export(program, verbose=False)):
        (y,) = byoc.load(byoc.partition_and_build(model, fallback=None)).run({"input": x})
        np.testing.assert_allclose(y, net(x), rtol=1e-5, atol=1e-6)


def test_an_exported_program_keeps_the_mode_of_its_norm():
    net, x = nn.BatchNorm1d(4), torch.randn(5, 4)
    artifact = byoc.partition_and_build(torch.export.export(net, (x,)), fallback=None)
    (y,) = byoc.load(artifact).run({"input": x})
    np.testing.assert_allclose(y, net(x), rtol=1e-5, atol=1e-6)
